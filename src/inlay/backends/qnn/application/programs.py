"""An export's Python programs, which do what cannot be a graph."""

from collections.abc import Mapping
from importlib import resources

from inlay.backends.handover import Handover, TaskProgram
from inlay.backends.qnn.application.models import session_settings
from inlay.backends.qnn.application.templates import rendered
from inlay.bundle.manifest import Manifest
from inlay.bundle.pending import PendingBundle

_CHAT = "chat.py"


def write_program(
    pending: PendingBundle,
    manifest: Manifest,
    models: Mapping[str, str],
    options: Mapping[str, str],
    handover: Handover,
) -> TaskProgram | None:
    """`options` are the provider's, and there are none for the CPU."""
    program = handover.task.program
    if program:
        settings = session_settings(pending.folder, models.values())
        text = rendered("sessions.py.jinja", processor=manifest.backend.upper(), options=options, settings=settings)
        pending.add("sessions.py", "application").write_bytes(text.encode())
    elif handover.has_chat_template:
        source = resources.files(__package__).joinpath("exported", _CHAT).read_bytes()
        program = TaskProgram(_CHAT, source, "[QUESTION]...", [])
    else:
        return None
    pending.add(program.file, "application").write_bytes(program.source)
    return program
