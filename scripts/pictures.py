"""Make the manual's pictures from real runs: python scripts/pictures.py YOLO PHOTOS SCENE

It needs the "dev" extra, Chromium, and the hub. YOLO is Ultralytics' export, PHOTOS a folder to calibrate it on, and
SCENE the photo that the README shows, which must be free to copy.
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


def draw_detections(yolo: str, photos: str, scene: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        inlay(folder, "build", yolo, "--target", "qcs6490", "--calibration", photos, "-o", "detector")
        inlay(folder, "run", "detector", "--input", scene, "--draw", "pictures")
        (drawn,) = (folder / "pictures").glob("*.jpg")
        shutil.copy(drawn, PICTURES / "detector.jpg")


def show_reports() -> None:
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
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    draw_detections(*(str(Path(argument).resolve()) for argument in sys.argv[1:]))
    show_reports()
