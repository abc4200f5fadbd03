"""A photo's way to a model's input, as `Preprocessing` takes it, in standard operators."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from inlay.graph.tensors import TensorSpec
from inlay.load.media.frames import BLACK_IN_YUV, RGB_TO_YUV, YUV_TO_RGB
from inlay.load.media.library_size import LibrarySize
from inlay.load.media.preprocessing import Preprocessing, has_channels_last, image_sizes, per_colour
from inlay.tasklib.modalities.encoder import ItemInGraph
from inlay.tasklib.modalities.photos.resampling import Stretch, interpolated, resized

if TYPE_CHECKING:
    from inlay.graph.expressions import Expr, HostGraph

PHOTO = "photo"
# These are Pillow's weights of red, green and blue in grey. They add up to 2 to the 16th.
_GREY = np.array([19595, 38470, 7471])


def photo_in_graph(graph: HostGraph, steps: Preprocessing, spec: TensorSpec) -> ItemInGraph:
    """Planes are by colour, row and column here. A size or a place is a vector of an x and a y, in doubles."""
    photo, planes = _photo_and_planes(graph, spec)
    size = _size_of(planes)
    _, colours, height, width = image_sizes(spec)
    if colours == 1:
        grey = (planes.astype(np.int32) * _GREY[:, None, None]).sum(0) + 2**15
        planes = (grey / 2**16).astype(np.uint8)[None]
    first_corner = size.like([0, 0])
    if steps.crop_first:
        planes, first_corner = _centre(planes, steps.crop_first)
    levels, region = _at_input_size(planes, steps, spec)
    region = region + graph.concat([first_corner, first_corner])

    if not spec.frame:
        return ItemInGraph({spec.name: _normalized(levels, steps, spec)}, region=region, size=size)
    # A frame of the model's size goes in as it is.
    fits = size.equals([width, height]).all()
    frame = photo.either(fits, _frame(levels, spec))
    return ItemInGraph({spec.name: frame}, region=region.where(~fits, [0, 0, width, height]), size=size)


def _photo_and_planes(graph: HostGraph, spec: TensorSpec) -> tuple[Expr, Expr]:
    """The graph's input, and its red, green and blue bytes."""
    if spec.frame == "nv12":
        meaning = "An NV12 frame of any even size, with 3/2 as many rows as its height, and no padding in a row."
        photo = graph.input(PHOTO, np.uint8, ["rows", "width"], meaning)
        rows = photo.size(0)
        width = photo.size(1)
        is_whole = (rows * width > 0) & rows.op("Mod", 3).equals(0) & width.op("Mod", 2).equals(0)
        return photo, _from_nv12(photo.checked(is_whole, "the frame does not have a size of NV12"))
    order = "BGR" if spec.frame == "bgr8" else "RGB"
    photo = graph.input(PHOTO, np.uint8, ["height", "width", 3], f"An upright photo or frame of any size, in {order}.")
    planes = photo.checked(photo.size(0) * photo.size(1) > 0, "the photo has no pixels").transpose(2, 0, 1)
    if spec.frame == "bgr8":
        planes = planes[[2, 1, 0]]
    return photo, planes


def _size_of(planes: Expr) -> Expr:
    return planes.graph.sizes(planes.size(2), planes.size(1)).astype(np.float64)


def _from_nv12(frame: Expr) -> Expr:
    width = frame.size(1)
    height = frame.size(0) * 2 / 3
    # The four pixels that share their chroma lie along the two axes of size 2.
    luma = frame[:height].astype(np.float64).reshape(height / 2, 2, width / 2, 2) - BLACK_IN_YUV[0]
    chroma = frame[height:].astype(np.float64).reshape(height / 2, 1, width / 2, 1, 2) - BLACK_IN_YUV[1:]
    planes = []
    for weights in YUV_TO_RGB:
        levels = luma * weights[0] + chroma @ weights[1:]
        planes.append(_bytes(levels.astype(np.float32)).reshape(height, width))
    return frame.graph.stack(planes)


def _frame(levels: Expr, spec: TensorSpec) -> Expr:
    if spec.frame == "rgb8":
        return _bytes(levels).transpose(1, 2, 0)
    if spec.frame == "bgr8":
        return _bytes(levels)[[2, 1, 0]].transpose(1, 2, 0)
    _, _, height, width = image_sizes(spec)
    # The planes are multiplied as they lie, as ONNX Runtime 1.32 crashes on a Transpose, a Cast and a MatMul in a row.
    rgb = levels.astype(np.float64).reshape(3, height * width)
    yuv = rgb.like(RGB_TO_YUV) @ rgb + BLACK_IN_YUV[:, None]
    chroma = yuv[1:].reshape(2, height // 2, 2, width // 2, 2).mean(2, 4).transpose(1, 2, 0)
    return _bytes(levels.graph.concat([yuv[0].reshape(height, width), chroma.reshape(height // 2, width)]))


def _bytes(levels: Expr) -> Expr:
    return levels.round().clip(0, 255).astype(np.uint8)


def _normalized(levels: Expr, steps: Preprocessing, spec: TensorSpec) -> Expr:
    colours = image_sizes(spec).colours
    if steps.channels == "bgr" and colours == 3:
        levels = levels[[2, 1, 0]]
    if spec.dtype == "uint8":
        values = _bytes(levels)
    else:
        mean = per_colour(colours, steps.mean)[:, None, None]
        std = per_colour(colours, steps.std)[:, None, None]
        values = (levels * steps.scale - mean) / std
    if has_channels_last(spec):
        values = values.transpose(1, 2, 0)
    return values[None]


def _centre(planes: Expr, fractions: tuple[float, float]) -> tuple[Expr, Expr]:
    """The first crop, which is black where it passes the photo's edges, and its top left corner."""
    size = _size_of(planes)
    cropped = (size[0].at_most(size[1]) * fractions[::-1]).floor().at_least(1)
    corner = ((size - cropped) / 2).floor()
    before = 0 - corner
    after = corner + cropped - size
    return planes.pad([0, before[1], before[0]], [0, after[1], after[0]]), corner


def _at_input_size(planes: Expr, steps: Preprocessing, spec: TensorSpec) -> tuple[Expr, Expr]:
    """Levels from 0 to 255 in floats, and the region of the planes that they show."""
    graph = planes.graph
    _, colours, height, width = image_sizes(spec)
    size = _size_of(planes)
    wanted = size.like([width, height])
    places = [size.like(np.arange(width)), size.like(np.arange(height))]

    if steps.resize == "crop" and steps.resize_to is None:
        whole = (wanted / size).max() * size
        corner = (whole - wanted) / 2
        start = (corner * (size / whole)).at_least(0)
        stop = ((corner + wanted) * (size / whole)).at_most(size)
        across, down = (Stretch(start[axis], stop[axis], wanted[axis], places[axis]) for axis in (0, 1))
        levels = resized(planes, across, down, steps.filter).astype(np.float32)
    else:
        whole = _resized_size(size, steps, spec)
        corner = _margins(whole - wanted, steps)
        columns, rows = (places[axis] + corner[axis] for axis in (0, 1))
        across = Stretch(size.like(0), size[0], whole[0], columns.clip(0, whole[0] - 1))
        down = Stretch(size.like(0), size[1], whole[1], rows.clip(0, whole[1] - 1))
        if steps.antialias:
            levels = resized(planes, across, down, steps.filter).astype(np.float32)
        else:
            levels = interpolated(planes, across, down)
        is_on_the_photo = rows.equals(down.kept)[:, None] & columns.equals(across.kept)
        levels = levels.where(is_on_the_photo, per_colour(colours, steps.fill)[:, None, None])
    return levels, graph.concat([corner * (size / whole), (corner + wanted) * (size / whole)])


def _resized_size(size: Expr, steps: Preprocessing, spec: TensorSpec) -> Expr:
    if steps.resize == "crop" and isinstance(steps.resize_to, int):
        return (size * steps.resize_to / size[0].at_most(size[1])).floor()
    target = size.like(steps.target(spec))
    if steps.resize in ("crop", "stretch"):
        return target
    ratios = size / target
    if steps.resize == "cover":
        ratio = ratios[0].at_most(ratios[1])
    else:
        ratio = ratios.max()
    fitted = (size / ratio).round().at_least(1)
    if steps.library_size is None:
        return fitted
    return target.where(_library_size(size, steps.library_size).equals(target).all(), fitted)


def _library_size(size: Expr, rule: LibrarySize) -> Expr:
    sides = size.like(rule.sides[::-1])
    zooms = sides / size
    if rule.rule == "fixed":
        unrounded = sides
    elif rule.rule == "shorter_side":
        unrounded = _by_shorter_side(size, *rule.sides)
    elif rule.rule == "within":
        unrounded = (size * zooms[0].at_most(zooms[1])).floor()
    else:
        changes = (1 - zooms).op("Abs")
        unrounded = size * zooms[0].where(changes[0] < changes[1], zooms[1])
    rounding = {"down": "Floor", "nearest": "Round", "up": "Ceil"}[rule.rounding]
    return (unrounded / rule.multiple).op(rounding).at_least(1) * rule.multiple


def _by_shorter_side(size: Expr, wanted_shorter: int, most_longer: int) -> Expr:
    shorter = size[0].at_most(size[1])
    longer = size.max()
    wanted = (most_longer * shorter / longer).where(longer / shorter * wanted_shorter > most_longer, wanted_shorter)
    new_size = size.graph.stack([(wanted * longer / shorter).floor(), wanted.round()])
    new_size = new_size.where(size[1] <= size[0], new_size[[1, 0]])
    return size.where(wanted.round().equals(shorter), new_size)


def _margins(excess: Expr, steps: Preprocessing) -> Expr:
    half = excess / 2
    if steps.odd_margin == "floor":
        return half.floor()
    return half.op("Ceil").where(excess < 0, half.round())
