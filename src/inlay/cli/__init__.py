"""The `inlay` command: arguments in, report out."""

__all__ = ["main"]


def main() -> None:
    try:  # Ctrl-C can come while the commands are still being imported.
        from inlay.cli import commands

        commands.main()
    except KeyboardInterrupt as stop:
        raise SystemExit(getattr(stop, "exit_status", 130)) from None
