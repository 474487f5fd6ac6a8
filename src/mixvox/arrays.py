"""Short aliases for NumPy array types, for use in annotations. `Float32` is an array of float32, not a scalar."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Float32 = NDArray[np.float32]
type Float64 = NDArray[np.float64]
type Int16 = NDArray[np.int16]
type Int32 = NDArray[np.int32]
type Int64 = NDArray[np.int64]
type UInt8 = NDArray[np.uint8]
