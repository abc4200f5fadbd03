"""A camera's frames: RGB or BGR bytes with the channels last, or NV12.

NV12 is a plane of luma, and under it half as many rows of chroma, with a U and a V for each two by two pixels.
Its colours are those of BT.601 in the limited range, as OpenCV converts them and V4L2's cameras give them by default.
"""

import numpy as np

from inlay.graph.arrays import Array, Floats
from inlay.graph.tensors import FrameFormat

LUMA = np.array([0.299, 0.587, 0.114])
RGB_TO_YUV = np.array(
    [
        219 / 255 * LUMA,
        224 / 255 * (np.array([0, 0, 1]) - LUMA) / (2 * (1 - LUMA[2])),
        224 / 255 * (np.array([1, 0, 0]) - LUMA) / (2 * (1 - LUMA[0])),
    ]
)
# The RGB of a pixel is this matrix times its Y, U and V, less those of black.
YUV_TO_RGB = np.linalg.inv(RGB_TO_YUV)
BLACK_IN_YUV = np.array([16, 128, 128])


def frame_shape(frame_format: FrameFormat, height: int, width: int) -> tuple[int, ...]:
    if frame_format == "nv12":
        return 1, height * 3 // 2, width, 1
    return 1, height, width, 3


def to_frame(rgb: Floats, frame_format: FrameFormat) -> Array:
    """The frame, with no axis for the batch, of levels from 0 to 255 by row, column and colour."""
    if frame_format == "rgb8":
        return _bytes(rgb)
    if frame_format == "bgr8":
        return _bytes(rgb[..., ::-1])
    height, width, _ = rgb.shape
    yuv = rgb @ RGB_TO_YUV.T + BLACK_IN_YUV
    chroma = yuv[..., 1:].reshape(height // 2, 2, width // 2, 2, 2).mean(axis=(1, 3))
    return _bytes(np.vstack([yuv[..., 0], chroma.reshape(height // 2, width)]))[..., np.newaxis]


def to_rgb(frame: Array, frame_format: FrameFormat) -> Array:
    """The bytes of a frame with no axis for the batch, by row, column and colour."""
    return _bytes(rgb_levels(frame, frame_format))


def rgb_levels(frame: Array, frame_format: FrameFormat) -> Floats:
    """The same, before they are rounded."""
    if frame_format == "rgb8":
        return frame.astype(np.float32)
    if frame_format == "bgr8":
        return frame[..., ::-1].astype(np.float32)
    height = len(frame) * 2 // 3
    width = frame.shape[1]
    luma = frame[:height].reshape(height, width, 1)
    chroma = frame[height:].reshape(height // 2, width // 2, 2).repeat(2, axis=0).repeat(2, axis=1)
    levels = (np.dstack([luma, chroma]) - BLACK_IN_YUV) @ YUV_TO_RGB.T
    return np.asarray(levels.clip(0, 255), np.float32)


def _bytes(levels: Floats) -> Array:
    return np.ascontiguousarray(np.rint(levels).clip(0, 255), np.uint8)
