"""Names for the NumPy types that pass between packages."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Floats = npt.NDArray[np.floating[Any]]
# A function that makes an array of zeros, given its shape and the name of its type.
Zeros = Callable[[Sequence[int], str], Array]
