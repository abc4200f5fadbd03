"""Names for the NumPy types that pass between packages."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Floats = npt.NDArray[np.floating[Any]]
Zeros = Callable[[Sequence[int], str], Array]  # makes an array of a shape and a type
