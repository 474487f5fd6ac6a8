"""`MixtureQuantizer`, the public interface that applies this package's quantisers to arbitrary real vectors."""

import math
import numbers
import os
from collections.abc import Iterator
from importlib import import_module
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from mixvox.arrays import Array, Float32, Float64, Int64, UInt8
from mixvox.entropy import mixed_radix
from mixvox.errors import MixvoxError
from mixvox.files.output import write_file
from mixvox.models.file import ModelFile
from mixvox.quantizers import trellis_rows, trellis_stream
from mixvox.quantizers.neighbours import Metric, NeighbourSearch
from mixvox.quantizers.search.step import find_step_for_budget
from mixvox.quantizers.search.stream import StreamEncoder, find_step_for_distortion
from mixvox.quantizers.trellis_mixture import MAX_COMPONENTS
from mixvox.quantizers.vector_fit import DISTORTION_SAMPLE_VALUES, fit_model
from mixvox.quantizers.vector_model import KIND, LEGACY_KIND, MAX_BITS, MAX_BITS_PER_DIMENSION, RowCoder, VectorModel
from mixvox.quantizers.vector_stream import MAX_STEP, MIN_STEP, PayloadKind, Stream, pack_stream, unpack_stream
from mixvox.units import bits_to_bytes

# Rows are processed in chunks that fit in the CPU cache, but that have enough rows to amortise reading the model.
_VALUES_PER_CHUNK, _MIN_ROWS_PER_CHUNK = 1 << 16, 512
_MAX_NEIGHBOURS = 1 << 20
# A trellis stream is better than fixed rows if it has more than this many bits per row, and if its step is less than
# this ratio times the step for vectors drawn from the model. Otherwise both are tried.
_MAX_SHORT_ROW_BITS, _MAX_TYPICAL_STEP_RATIO = 24, 2


class _Design(NamedTuple):
    """The row coder configuration for one number of bits.

    The pickles of mixvox 0.1 contain an instance, so the class must keep its name, its module and four fields.
    """

    bits: int  # The bits that the coder uses. Any further bits of a row are padding.
    byte_count: int  # The bytes that hold those bits.
    step: float  # The step of a stream with about the same rate.
    coder: RowCoder


class MixtureQuantizer:
    """Compresses vectors to any number of bits, from one fit of a Gaussian mixture.

    >>> quantizer = MixtureQuantizer(n_components=16, random_state=0).fit(vectors)
    >>> codes = quantizer.encode(vectors, bits=256)  # (rows, 32) uint8
    >>> restored = quantizer.decode(codes, bits=256)

    `fit` and `load` set the attributes `n_features_in_` and `n_components_`. The latter is less than `n_components` if
    there were too few training rows.
    """

    n_components_: int
    n_features_in_: int
    _model: VectorModel
    _cached_configuration: _Design | None

    def __init__(self, n_components: int = 16, *, random_state: Any = None) -> None:
        self.n_components = n_components
        self.random_state = random_state

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments, as a scikit-learn estimator does. `deep` is ignored."""
        return {"n_components": self.n_components, "random_state": self.random_state}

    def set_params(self, **params: Any) -> Self:
        """Set any of the constructor's arguments, as a scikit-learn estimator does, and return the quantiser."""
        if unknown_names := params.keys() - self.get_params():
            raise MixvoxError(
                f"MixtureQuantizer has no parameter '{min(unknown_names)}'; expected n_components or random_state"
            )
        vars(self).update(params)
        return self

    def __sklearn_tags__(self) -> Any:
        """Return the estimator's tags. Only scikit-learn calls this method, so the import cannot fail."""
        utils = import_module("sklearn.utils")
        return utils.Tags(estimator_type=None, target_tags=utils.TargetTags(required=False))

    def __repr__(self) -> str:
        return f"MixtureQuantizer(n_components={self.n_components!r}, random_state={self.random_state!r})"

    def __getstate__(self) -> dict[str, Any]:
        """Return the parameters and the model file's bytes, so that a pickle depends on no class but this one."""
        return self.get_params() | ({"_model": self._model.file.data} if hasattr(self, "_model") else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.n_components, self.random_state = state["n_components"], state["random_state"]
        if model := state.get("_model"):  # A pickle of mixvox 0.1 has a ModelFile, and derived state that is ignored.
            self._set_model(model if isinstance(model, ModelFile) else ModelFile.from_bytes(model))

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Fit the model to the (rows, features) real numbers in `X`, and return the quantiser. `y` is ignored."""
        component_count = _check_positive_integer("n_components", self.n_components, MAX_COMPONENTS)
        rng = np.random.default_rng(self.random_state)
        return self._set_model(fit_model(_convert_to_matrix(X), component_count, rng))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model as a safetensors file. Codes decode only with the exact model that encoded them."""
        write_file(path, self._get_model().file.data)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Return a fitted quantiser from a file that `save` wrote."""
        model = ModelFile.load(path)
        if model.kind not in (KIND, LEGACY_KIND):
            raise MixvoxError(f"{path} is a model for '{model.kind}', not for vectors")
        quantizer = cls()._set_model(model)
        return quantizer.set_params(n_components=quantizer.n_components_)

    def encode(self, X: ArrayLike, bits: int) -> UInt8:
        """Return the (rows, ⌈bits/8⌉) uint8 codes of the (rows, features) vectors in `X`. Rows are independent."""
        configuration, vectors = self._get_configuration(bits), self._check_vectors(X)
        codes = np.zeros((len(vectors), bits_to_bytes(int(bits))), np.uint8)
        for chunk in self._iterate_chunks(len(vectors)):
            rows = self._model.standardize_vectors(vectors[chunk])
            codes[chunk, : configuration.byte_count] = configuration.coder.encode(rows)
        return codes

    def decode(self, codes: ArrayLike, bits: int) -> Float64:
        """Return the (rows, features) vectors of the `codes` that `encode` gave for the same `bits`."""
        configuration, codes = self._get_configuration(bits), _check_codes(codes, bits)
        vectors = np.empty((len(codes), self._model.dimension))
        for chunk in self._iterate_chunks(len(codes)):
            rows = configuration.coder.decode(codes[chunk, : configuration.byte_count])
            vectors[chunk] = self._model.restore_vectors(rows, configuration.step)
        return vectors

    def search(
        self,
        queries: ArrayLike,
        codes: ArrayLike,
        bits: int,
        k: int = 10,
        metric: Metric = "l2",
        *,
        candidates: ArrayLike | None = None,
    ) -> tuple[Float32, Int64]:
        """Find each query's `k` nearest decoded `codes`. Return their distances and row indices, best first.

        Both results are (queries, k). As in Faiss, "l2" gives squared distances, "ip" gives inner products, "cosine"
        gives cosine similarities, and the index −1 means that there is no row. `candidates` has a row of indices for
        each query, and only those codes are read. Without it, all codes are read, a chunk at a time.
        """
        self._get_configuration(bits)  # This checks `bits` before anything depends on it.
        queries = np.array(self._check_vectors(queries), np.float64, order="C")
        codes = _check_codes(codes, bits)
        neighbour_count = _check_positive_integer("k", k, _MAX_NEIGHBOURS)
        neighbours = NeighbourSearch(queries, neighbour_count, metric, self._model.centre)
        if candidates is None:
            for chunk in self._iterate_chunks(len(codes)):
                neighbours.add_candidates(self.decode(codes[chunk], bits), chunk.start)
        else:
            row_indices, query_indices = _list_candidate_pairs(candidates, len(queries), len(codes))
            for chunk in self._iterate_chunks(len(row_indices)):
                unique_indices, inverse = np.unique(row_indices[chunk], return_inverse=True)
                vectors = self.decode(codes[unique_indices], bits)[inverse]
                neighbours.add_candidate_pairs(query_indices[chunk], vectors, unique_indices[inverse])
        return neighbours.get_results()

    def encode_stream(self, X: ArrayLike, bits: int | None = None, *, distortion: float | None = None) -> bytes:
        """Entropy-code all rows of `X` together, with less error than `encode`. Give either `bits` or `distortion`.

        With `bits`, the result has a 12-byte header and at most ⌈rows × bits / 8⌉ further bytes. With `distortion`,
        each row's expected mean squared error is at most that value, and a row decodes identically in any batch.
        """
        rows = self._get_model().standardize_vectors(self._check_vectors(X))
        if bits is not None and distortion is None:
            stream = self._encode_to_size(rows, _check_positive_integer("bits", bits, MAX_BITS))
        elif bits is None and distortion is not None and 0 < distortion < math.inf:
            stream = self._encode_to_rms_error(rows, math.sqrt(distortion) / self._model.scale)
        else:
            raise MixvoxError(
                f"expected either bits or a positive, finite distortion: got bits={bits}, distortion={distortion}"
            )
        return pack_stream(stream, self._model.file.hash)

    def decode_stream(self, data: bytes) -> Float64:
        """Return the (rows, features) vectors of a stream from `encode_stream`, or raise `DamagedError`."""
        stream = unpack_stream(data, self._get_model().file.hash)
        if stream.kind is PayloadKind.TRELLIS:
            return self._model.restore_flagged_vectors(*self._decode_trellis_rows(stream))
        is_fixed = stream.kind is PayloadKind.FIXED_ROWS
        step = self._get_configuration(int(stream.parameter)).step if is_fixed else stream.parameter
        return self._model.restore_vectors(self._decode_rows(stream), step)

    def predict_distortion(self, bits: int, *, stream: bool = False) -> float:
        """Return the expected mean squared error of `encode`, or with `stream` of `encode_stream`, at `bits` bits.

        The estimate comes from coding vectors that are drawn from the model, so it applies to data like the training
        rows.
        """
        coder, model = self._get_configuration(bits).coder, self._model
        rows = model.mixture.sample(DISTORTION_SAMPLE_VALUES // model.dimension, np.random.default_rng(0))
        if stream:
            decoded = self._decode_rows(self._encode_to_size(rows, int(bits)))
        else:
            decoded = coder.decode(coder.encode(rows))
        return float(np.mean(np.square(decoded - rows))) * model.scale**2

    def _encode_to_rms_error(self, rows: Float64, rms_error: float) -> Stream:
        """Return a stream in which each of the standardised `rows` has an expected error of at most `rms_error`."""
        model = self._model
        # The step is one to two times the RMS error, so these limits keep it in the range that the header can hold.
        distortion = min(max(rms_error, MIN_STEP), MAX_STEP / 2) ** 2
        step = find_step_for_distortion(model.trellis_mixture, distortion)
        payload = StreamEncoder(model.trellis_mixture, rows, model.row_bounds, step).encode(step, distortion)
        return Stream(PayloadKind.TRELLIS, len(rows), step, payload)

    def _encode_to_size(self, rows: Float64, bits: int) -> Stream:
        """Return the stream with the lowest error for the standardised `rows` within `bits` bits per row.

        Fixed rows can beat a trellis stream when labels take most of the bits, or when the rows are far from the model.
        """
        configuration, byte_budget = self._get_configuration(bits), bits_to_bytes(len(rows) * bits)
        typical_step, streams = configuration.step, []
        encoder = StreamEncoder(self._model.trellis_mixture, rows, self._model.row_bounds, typical_step)
        if 8 * byte_budget > encoder.compute_min_budget_bits():
            step, payload = find_step_for_budget(encoder.encode, byte_budget, typical_step, MIN_STEP, rows.size)
            streams.append(Stream(PayloadKind.TRELLIS, len(rows), step, payload))
            is_typical = bits > _MAX_SHORT_ROW_BITS and step < _MAX_TYPICAL_STEP_RATIO * typical_step
            if is_typical and encoder.can_resolve_step(step):
                return streams[0]
        # Trellis-coded rows are big-endian and `join_codes` is little-endian, so it can join them only as whole bytes.
        row_bits = configuration.bits if configuration.bits < trellis_rows.MIN_BITS else configuration.bits // 8 * 8
        payload = mixed_radix.join_codes(self._get_configuration(row_bits).coder.encode(rows), row_bits)
        streams.append(Stream(PayloadKind.FIXED_ROWS, len(rows), row_bits, payload))
        return min(streams, key=lambda stream: np.square(self._decode_rows(stream) - rows).sum())

    def _decode_rows(self, stream: Stream) -> Float64:
        """Return the standardised rows of a stream of any kind."""
        if stream.kind is not PayloadKind.FIXED_ROWS:
            return self._decode_trellis_rows(stream)[0]
        configuration = self._get_configuration(int(stream.parameter))
        return configuration.coder.decode(mixed_radix.split_codes(stream.payload, stream.row_count, configuration.bits))

    def _decode_trellis_rows(self, stream: Stream) -> tuple[Float64, Array]:
        """Return the standardised rows of a trellis stream, and their `is_out_of_range` flags."""
        mixture, has_parameters = self._model.trellis_mixture, stream.kind is PayloadKind.TRELLIS
        return trellis_stream.decode_rows(mixture, stream.payload, stream.row_count, stream.parameter, has_parameters)

    def _get_configuration(self, bits: int) -> _Design:
        """Check `bits`, and return its configuration. The last one is cached, for callers that code a row at a time."""
        model = self._get_model()
        used_bits = min(_check_positive_integer("bits", bits, MAX_BITS), MAX_BITS_PER_DIMENSION * model.dimension)
        configuration = self._cached_configuration
        if configuration is None or configuration.bits != used_bits:
            coder, step = model.create_row_coder(used_bits)
            self._cached_configuration = configuration = _Design(used_bits, bits_to_bytes(used_bits), step, coder)
        return configuration

    def _iterate_chunks(self, row_count: int) -> Iterator[slice]:
        rows_per_chunk = max(_VALUES_PER_CHUNK // self._model.dimension, _MIN_ROWS_PER_CHUNK)
        return (slice(start, start + rows_per_chunk) for start in range(0, row_count, rows_per_chunk))

    def _check_vectors(self, vectors: ArrayLike) -> Array:
        """Return `vectors` as a finite matrix with the model's number of features, or raise `MixvoxError`."""
        dimension, matrix = self._get_model().dimension, _convert_to_matrix(vectors)
        if matrix.shape[1] != dimension:
            raise MixvoxError(f"the vectors have {matrix.shape[1]} features, but the model has {dimension}")
        return matrix

    def _get_model(self) -> VectorModel:
        if not hasattr(self, "_model"):
            raise MixvoxError("this MixtureQuantizer is not fitted yet; call fit first")
        return self._model

    def _set_model(self, file: ModelFile) -> Self:
        self._model, self._cached_configuration = VectorModel(file), None
        self.n_components_, self.n_features_in_ = self._model.component_count, self._model.dimension
        return self


def _check_positive_integer(name: str, value: Any, maximum: int) -> int:
    """Return the `value` of the parameter `name` as an int from 1 to `maximum`, or raise `MixvoxError`."""
    if not isinstance(value, numbers.Integral) or not 1 <= int(value) <= maximum:
        raise MixvoxError(f"{name} must be an integer from 1 to {maximum}, not {value!r}")
    return int(value)


def _check_codes(codes: ArrayLike, bits: int) -> UInt8:
    """Return `codes` as a (rows, ⌈bits/8⌉) uint8 array without copying them, or raise `MixvoxError`."""
    array, byte_count = np.asarray(codes), bits_to_bytes(int(bits))
    if array.dtype != np.uint8 or array.shape[1:] != (byte_count,):
        expected = f"uint8 of shape (rows, {byte_count})"
        raise MixvoxError(f"codes of {bits} bits must be {expected}, not {_describe_array(array)}")
    return array


def _list_candidate_pairs(candidates: ArrayLike, query_count: int, row_count: int) -> tuple[Int64, Int64]:
    """Return the row index and the query index of each distinct pair in `candidates`, sorted by row."""
    indices = np.asarray(candidates)
    if indices.dtype.kind not in "iu" or indices.ndim != 2 or len(indices) != query_count:
        raise MixvoxError(f"candidates must be integers of shape ({query_count}, any), not {_describe_array(indices)}")
    if indices.size and not -1 <= indices.min() <= indices.max() < row_count:
        raise MixvoxError(
            f"candidates must be row indices from 0 to {row_count - 1}, or −1 for none: "
            f"got {indices.min()} to {indices.max()}"
        )
    pair_keys = indices.astype(np.int64) * query_count + np.arange(query_count)[:, None]
    return np.divmod(np.unique(pair_keys[indices >= 0]), max(query_count, 1))


def _convert_to_matrix(vectors: ArrayLike) -> Array:
    """Return `vectors` as a two-dimensional array of finite real numbers, or raise `MixvoxError`."""
    # NumPy has no bfloat16 or float8. PyTorch's cannot be converted directly, and those of ml_dtypes have the kind "V".
    if str(getattr(vectors, "dtype", "")).startswith(("torch.bfloat16", "torch.float8")):
        vectors = cast(Any, vectors).float()
    matrix = np.asarray(vectors)
    if matrix.dtype.kind == "V" and np.can_cast(matrix.dtype, np.float32):
        matrix = matrix.astype(np.float32)
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise MixvoxError(f"vectors must be real, of shape (rows, features), not {_describe_array(matrix)}")
    if not np.isfinite(matrix).all():
        row, column = np.argwhere(~np.isfinite(matrix))[0]
        raise MixvoxError(f"vectors must not contain NaN or infinity: got {matrix[row, column]} at [{row}, {column}]")
    return matrix


def _describe_array(array: Array) -> str:
    return f"{array.dtype} of shape {array.shape}"
