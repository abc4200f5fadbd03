"""Tiny models in the forms of Ultralytics' exports. They find red and green squares, so the right answers are known."""

import numpy as np
import onnx_ir as ir
from PIL import Image

from tests.support.instances import Sketch

HEIGHT, WIDTH, CELL = 32, 48, 8
CELLS = HEIGHT * WIDTH // CELL**2
NAMES = {0: "red", 1: "green"}
COLOURS = {"red": (250, 20, 20), "green": (20, 250, 20)}
# A photo is 192 x 96, so the letterbox shrinks it to a quarter and puts 4 rows above it. These squares fill cells.
SQUARES = {"red": (32, 16, 64, 48), "green": (128, 48, 160, 80)}


def photo(squares=SQUARES, seed=0):
    pixels = np.random.default_rng(seed).integers(60, 180, (96, 192, 1), np.uint8).repeat(3, axis=2)
    for label, (left, top, right, bottom) in squares.items():
        pixels[top:bottom, left:right] = COLOURS[label]
    return Image.fromarray(pixels)


def photos(folder, count=8):
    """Each has a square of each colour. Returns the squares, by the photo's name."""
    folder.mkdir(parents=True)
    drawn = {}
    for number in range(count):
        red, green = 32 * (number % 3), 96 + 32 * (number // 3 % 3)
        drawn[f"{number}.png"] = {"red": (red, 16, red + 32, 48), "green": (green, 48, green + 32, 80)}
        photo(drawn[f"{number}.png"], number).save(folder / f"{number}.png")
    return drawn


def colour_logits(s, x, cell):
    """For red and for green, about 4 where a cell has that colour, and -4 where it is grey."""
    mixture = np.float32([[9, -4.5, -4.5], [-4.5, 9, -4.5]])[:, :, None, None]
    kernel = np.tile(mixture, (1, 1, cell, cell)) / cell**2
    return s.op("Conv", x, kernel, np.float32([-4, -4]), strides=[cell, cell])


def detector(path, layout="yolov8", *, kind="detect", in_fractions=False, metadata=None, dynamic=False):
    """A box is its cell. A pose has a keypoint at its centre, and one at its corner. A mask is where the colour is."""
    s = Sketch(0)
    x = s.input([1, 3, HEIGHT, WIDTH])
    scores = s.op("Sigmoid", s.op("Reshape", colour_logits(s, x, CELL), [1, 2, CELLS]))
    rows, columns = np.divmod(np.arange(CELLS), WIDTH // CELL)
    extent = np.array([[WIDTH], [HEIGHT]]) if in_fractions else np.ones((2, 1))
    centres = (np.stack([columns, rows]) + 0.5) * CELL / extent
    sizes = np.full((2, CELLS), CELL) / extent
    ones = np.ones((1, CELLS))

    def constant(*parts):
        return np.vstack(parts).astype(np.float32)[None]

    more = []
    outputs = []
    if kind == "pose":
        more = [constant(centres, ones, centres - sizes / 2, ones / 4)]
    if kind == "segment":
        more = [scores]
        outputs = [colour_logits(s, x, 2)]

    if layout == "yolov8":
        found = s.op("Concat", constant(centres, sizes), scores, *more, axis=1)
    elif layout == "yolov5":
        found = s.op("Concat", constant(centres, sizes, 0.9 * ones), scores, *more, axis=1)
        found = s.op("Transpose", found, perm=[0, 2, 1])
    else:
        best = s.op("ReduceMax", scores, [1])
        labels = s.op("Cast", s.op("ArgMax", scores, axis=1), to=ir.DataType.FLOAT)
        every = s.op("Concat", constant(centres - sizes / 2, centres + sizes / 2), best, labels, *more, axis=1)
        _, order = s.op("TopK", s.op("Reshape", best, [CELLS]), [10], outputs=2)
        found = s.op("Gather", s.op("Transpose", every, perm=[0, 2, 1]), order, axis=1)

    stated = {"stride": 32, "names": NAMES}
    if layout != "yolov5":
        stated |= {"task": kind, "imgsz": [HEIGHT, WIDTH], "end2end": layout == "end-to-end"}
    if kind == "pose":
        stated["kpt_shape"] = [2, 3]
    model = s.model([found, *outputs])
    if dynamic:
        x.shape = ir.Shape(["batch", 3, "height", "width"])
    return save(model, path, stated if metadata is None else metadata)


def classifier(path, metadata=None):
    s = Sketch(0)
    logits = s.op("Flatten", s.op("GlobalMaxPool", colour_logits(s, s.input([1, 3, HEIGHT, HEIGHT]), 4)))
    stated = {"stride": 1, "names": NAMES, "task": "classify", "imgsz": [HEIGHT, HEIGHT]}
    return save(s.model(s.op("Softmax", logits, axis=1)), path, stated if metadata is None else metadata)


def segmenter(path, *, gives_indices=False):
    """Its labels are the background, red and green, for every two by two pixels."""
    s = Sketch(0)
    colours = colour_logits(s, s.input([1, 3, HEIGHT, WIDTH]), 2)
    logits = s.op("Conv", colours, np.eye(3, 2, -1, np.float32)[:, :, None, None])
    if gives_indices:
        logits = s.op("ArgMax", logits, axis=1, keepdims=0)
    names = {0: "background", 1: "red", 2: "green"}
    return save(s.model(logits), path, {"stride": 8, "names": names, "task": "semantic", "imgsz": [HEIGHT, WIDTH]})


def save(model, path, metadata):
    model.metadata_props.update({key: str(value) for key, value in metadata.items()})
    ir.save(model, path)
    return path
