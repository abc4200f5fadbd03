"""Pictures to calibrate and to judge on where the user gives no photos: scenes, pages and charts, drawn from a seed."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from inlay.graph.arrays import Floats
from inlay.tasklib.decoders.corpus import read_plain_text

_SIZE = (640, 480)
_LEAVES = 1500


def made_up_pictures(seeds: range) -> list[Image.Image]:
    kinds = (_scene, _scene, _page, _scene, _scene, _chart)
    # The legacy generator's stream is frozen, so every NumPy release draws the same.
    return [kinds[seed % len(kinds)](np.random.RandomState(seed)) for seed in seeds]


def _scene(random: np.random.RandomState) -> Image.Image:
    """The "dead leaves" model: shapes of every size hide one another, which gives a photo's edges and its spectrum."""
    _, height = _SIZE
    palette = random.uniform(0, 255, (4, 3))
    picture = Image.new("RGB", _SIZE, tuple(palette[0].astype(int)))
    draw = ImageDraw.Draw(picture)
    for radius in np.minimum(5 * random.uniform(0, 1, _LEAVES) ** -0.75, height / 2):
        x, y = random.uniform(0, 1, 2) * _SIZE
        tall = radius * random.uniform(0.3, 2)
        colour = random.dirichlet([0.4] * len(palette)) @ palette * random.uniform(0.3, 1.2)
        shape = draw.ellipse if random.uniform() < 0.7 else draw.rectangle
        shape((x - radius, y - tall, x + radius, y + tall), tuple(colour.clip(0, 255).astype(int)))

    # As in a photo, a part is out of focus, and all is shaded and has a grain.
    in_focus = Image.fromarray((_clouds(random, 2.5) > 0).astype(np.uint8) * 255).filter(ImageFilter.BoxBlur(20))
    picture = Image.composite(picture, picture.filter(ImageFilter.GaussianBlur(random.uniform(2, 30))), in_focus)
    shaded = np.asarray(picture) * np.exp(0.4 * _clouds(random, 2) + 0.15 * _clouds(random, 1))[..., None]
    return Image.fromarray(shaded.clip(0, 255).astype(np.uint8))


def _clouds(random: np.random.RandomState, power: float) -> Floats:
    """Noise whose amplitude falls with this power of the frequency, with a deviation of 1."""
    width, height = _SIZE
    frequencies = np.hypot(*np.meshgrid(np.fft.fftfreq(width), np.fft.fftfreq(height)))
    frequencies[0, 0] = np.inf
    noise = np.fft.ifft2(np.fft.fft2(random.normal(size=(height, width))) / frequencies**power).real
    return np.asarray(noise / noise.std())


def _page(random: np.random.RandomState) -> Image.Image:
    picture = Image.new("RGB", _SIZE, "white")
    size = random.randint(16, 28)
    words = read_plain_text(None).split()
    start = random.randint(len(words) // 2)
    lines = [" ".join(words[first : first + 7]) for first in range(start, start + 7 * _SIZE[1] // size, 7)]
    ImageDraw.Draw(picture).text((24, 24), "\n".join(lines), "black", ImageFont.load_default(size))
    return picture


def _chart(random: np.random.RandomState) -> Image.Image:
    width, height = _SIZE
    picture = Image.new("RGB", _SIZE, "white")
    draw = ImageDraw.Draw(picture)
    floor = height - 50
    for number, left in enumerate(range(70, width - 70, 90)):
        top = random.randint(40, floor)
        draw.rectangle((left, top, left + 60, floor), tuple(random.randint(0, 220, 3)))
        draw.text((left, floor + 10), str(2001 + number), "black", ImageFont.load_default(22))
    draw.line([(50, 30), (50, floor), (width - 30, floor)], "black", 2)
    return picture
