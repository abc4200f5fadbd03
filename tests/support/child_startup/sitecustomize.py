"""Python imports this in every process that a test starts, however deep. It notes each start of a vendor's compiler."""

import os
import sys
from pathlib import Path

COMPILERS = {"inlay.backends.qnn.worker", "inlay.backends.neutron.worker", "ethosu.vela"}

for module in COMPILERS.intersection(sys.orig_argv):
    with Path(os.environ["INLAY_TEST_COMPILER_LOG"]).open("a") as log:
        log.write(f"{module}\n")
