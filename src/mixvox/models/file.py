"""The model file format: safetensors with one JSON metadata entry, so that loading a model executes no code.

Coded data identifies its model by the hash of the file's bytes.

Normative (bit-exact).
"""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import DTypeLike

from mixvox.arrays import Array, Float64
from mixvox.errors import MixvoxError

FORMAT_VERSION = 1
MAX_FILE_BYTES = 1 << 30
HASH_BYTES = 4

_METADATA_KEY = "mixvox"
_LENGTH_BYTES = 8  # A safetensors file starts with the length of its JSON header.


@dataclass(frozen=True)
class ModelFile:
    """The named arrays and settings of a model.

    A file is untrusted input, so read it through the `get_*` methods, which validate what they return.
    The pickles of mixvox 0.1 name this class, its module and its fields.
    """

    data: bytes = field(repr=False)  # The whole file.
    hash: str  # See `compute_hash`.
    kind: str  # The codec or quantiser that the model is for.
    settings: Mapping[str, Any] = field(compare=False)
    arrays: Mapping[str, Array] = field(compare=False, repr=False)

    @classmethod
    def from_arrays(cls, kind: str, arrays: Mapping[str, Array], **settings: Any) -> Self:
        """Serialise `arrays` and the JSON values in `settings`. Equal arguments give equal bytes."""
        # safetensors writes several metadata entries in random order, which would change the hash, so there is one.
        metadata = json.dumps({"version": FORMAT_VERSION, "kind": kind, "settings": settings}, sort_keys=True)
        contiguous_arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        return cls.from_bytes(safetensors.numpy.save(contiguous_arrays, {_METADATA_KEY: metadata}))

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "the model") -> Self:
        """Parse the contents of a model file. `name` identifies the file in error messages."""
        try:
            arrays = safetensors.numpy.load(data)
            header_size = int.from_bytes(data[:_LENGTH_BYTES], "little")
            header = json.loads(data[_LENGTH_BYTES : _LENGTH_BYTES + header_size])
            metadata = json.loads(header["__metadata__"][_METADATA_KEY])
            version, kind, settings = metadata["version"], str(metadata["kind"]), dict(metadata["settings"])
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise MixvoxError(f"{name} is not a mixvox model file") from error
        if version != FORMAT_VERSION:
            raise MixvoxError(f"{name} has format version {version}, which needs a newer mixvox")
        return cls(data, cls.compute_hash(data), kind, settings, arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read and parse the model file at `path`."""
        if (size := Path(path).stat().st_size) > MAX_FILE_BYTES:
            limit = f"{MAX_FILE_BYTES >> 20} MiB"
            raise MixvoxError(f"{path} has {size:,} bytes, which is over the limit of {limit} for a model file")
        return cls.from_bytes(Path(path).read_bytes(), str(path))

    @staticmethod
    def compute_hash(data: bytes) -> str:
        """Return the first HASH_BYTES bytes of the SHA-256 of `data`, in hexadecimal."""
        return hashlib.sha256(data).digest()[:HASH_BYTES].hex()

    def get_array(self, name: str, dtype: DTypeLike, *shape: int | range) -> Array:
        """Return a copy of the array `name`, which must be finite and safely convertible to `dtype`.

        `shape` gives the required length of each axis, or the range of allowed lengths.
        """
        array = self.arrays.get(name)
        if array is None:
            raise self.create_entry_error(name, "the array is missing")
        allowed_lengths = [length if isinstance(length, range) else (length,) for length in shape]
        if array.ndim != len(shape) or any(
            length not in allowed for length, allowed in zip(array.shape, allowed_lengths, strict=True)
        ):
            raise self.create_entry_error(name, f"expected shape {_format_shape(shape)}, got {array.shape}")
        if not np.can_cast(array.dtype, dtype):
            raise self.create_entry_error(name, f"expected {np.dtype(dtype)}, got {array.dtype}")
        if not np.isfinite(array).all():
            raise self.create_entry_error(name, "it contains NaN or infinity")
        return np.array(array, dtype)

    def get_bounded_array(self, name: str, low: float, high: float, *shape: int | range) -> Float64:
        """Return the array `name` as `get_array` does, in float64. Every value must be from `low` to `high`."""
        array = self.get_array(name, np.float64, *shape)
        if not low <= array.min() <= array.max() <= high:
            actual_range = f"{array.min():g} to {array.max():g}"
            raise self.create_entry_error(name, f"expected values from {low:g} to {high:g}, got {actual_range}")
        return array

    def get_number(self, name: str, low: float, high: float) -> float:
        """Return the setting `name`, which must be a number from `low` to `high`."""
        value = self.settings.get(name)
        if not isinstance(value, int | float) or not low <= value <= high:
            raise self.create_entry_error(name, f"expected a number from {low:g} to {high:g}, got {value!r:.40}")
        return float(value)

    def create_entry_error(self, name: str, reason: str | None = None) -> MixvoxError:
        """Return the error to raise when the array or setting `name` is missing or invalid."""
        message = f"model {self.hash} has no valid '{name}'"
        return MixvoxError(f"{message}: {reason}" if reason else message)


def _format_shape(shape: tuple[int | range, ...]) -> str:
    lengths = (f"{length.start} to {length.stop - 1}" if isinstance(length, range) else str(length) for length in shape)
    return f"({', '.join(lengths)})"
