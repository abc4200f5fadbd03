"""The percentiles of measured times."""

import numpy as np
from numpy.typing import ArrayLike

from inlay.results import Latency


def percentiles(seconds: ArrayLike) -> Latency:
    milliseconds = 1000 * np.percentile(np.asarray(seconds), (50, 90, 99))
    p50, p90, p99 = milliseconds.tolist()
    return Latency(round(p50, 3), round(p90, 3), round(p99, 3))
