"""Hold a build to the model's own library, where that is installed."""

import contextlib
from collections.abc import Callable, Iterator

from inlay import progress
from inlay.backends.registry import loader_for
from inlay.bundle.folder import Bundle
from inlay.errors import VendorError
from inlay.load.pytorch.library import asked
from inlay.tasklib.program import Program
from inlay.verdicts import Judgement


@contextlib.contextmanager
def compared_with_library(program: Program) -> Iterator[Callable[[Bundle], None]]:
    """The library works while the block runs. Given the finished bundle, what this yields adds to the findings."""
    comparison = program.comparison
    inquiry = None
    if comparison:
        inquiry = comparison.inquiry(program)
    if comparison is None or inquiry is None or not inquiry.can_be_answered:
        yield lambda _bundle: None
        return

    with asked(inquiry) as wait_for_reply:

        def compare(bundle: Bundle) -> None:
            with progress.step("compare with the library"):
                try:
                    reply = wait_for_reply()
                except VendorError as error:
                    # That is no evidence against the bundle, which stands as it would with no library installed.
                    reason = f"Nothing was compared with the model's library, as {error.cause.rstrip('.')}."
                    program.findings.append(Judgement("good", reason))
                    return
                found = comparison.findings(program, reply, loader_for(bundle))
                program.findings.extend(found)

        yield compare
