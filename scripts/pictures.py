"""Make the manual's pictures from real runs: python scripts/pictures.py

It needs the "dev" extra, Chromium, and the hub.
"""

import io
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

PICTURES = Path(__file__).parents[1] / "docs" / "pictures"
MODEL = "Xenova/all-MiniLM-L6-v2", "--target", "snapdragon-x-elite"
WINDOW = {"width": 1000, "height": 560}
COLOURS = 128  # So few colours keep a picture to a few dozen kilobytes.


def inlay(folder: Path, *arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "inlay", *arguments], cwd=folder, check=True)


def main() -> None:
    PICTURES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder = Path(scratch)
        inlay(folder, "check", *MODEL, "--html", "check.html")
        inlay(folder, "build", *MODEL, "--context-length", "128", "-o", "embedder")
        inlay(folder, "verify", "embedder", "--html", "verify.html")
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(viewport=WINDOW)
        for name in ("check", "verify"):
            tab.goto((folder / f"{name}.html").as_uri())
            if name == "check":
                tab.locator("button.reason").first.click()
            else:
                tab.get_by_text("SQNR after each layer").evaluate("heading => heading.scrollIntoView()")
            picture = Image.open(io.BytesIO(tab.screenshot())).convert("RGB").quantize(COLOURS)
            picture.save(PICTURES / f"{name}.png", optimize=True)


if __name__ == "__main__":
    main()
