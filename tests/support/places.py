"""Where the checkout's own folders are, and the outside data that may lie beside it."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"

CASES_FOLDER = Path(os.environ.get("INLAY_CASES", SHARED / "cases"))
