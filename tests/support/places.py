"""Where the checkout's own folders are, and the outside data that may lie beside it."""

import json
import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"

CASES = Path(os.environ.get("INLAY_CASES", SHARED / "cases"))
CASES = json.loads((CASES / "cases.json").read_text()) if CASES.is_dir() else {}
