"""Exact k-nearest-neighbour search among vectors that arrive a chunk at a time.

A float32 matrix product prefilters the vectors, and the few that pass are measured in float64. The result is that of an
exact search, at about the speed of a float32 one.

Every metric is expressed as a *cost* to minimise: the squared distance, or else the negated inner product.
"""

import math
from typing import Literal, NamedTuple, get_args

import numpy as np

from mixvox.arrays import Float32, Float64, Int64
from mixvox.errors import MixvoxError
from mixvox.kernels.compiler import jit

Metric = Literal["l2", "ip", "cosine"]

_QUERIES_PER_BATCH = 512
_PREFILTER_GROUP_SIZE = 64  # Vectors are prefiltered in groups of this size, and usually none in a group passes.
_FLOAT32_EPSILON, _FLOAT32_UNDERFLOW = 2.0**-23, 1e-30


class _ApproximateProducts(NamedTuple):
    """The float32 inner products of queries and vectors, and the norms that bound their rounding errors."""

    values: Float32  # (queries, vectors)
    scale: float  # The inner products are `values` times this.
    query_norms: Float64
    vector_norms: Float64


class NeighbourSearch:
    """Holds the best `neighbour_count` candidates so far for each of the (queries, K) `queries`.

    `centre` is a point among the vectors. Approximate distances are computed relative to it, because float32 is most
    precise near its origin.
    """

    def __init__(self, queries: Float64, neighbour_count: int, metric: Metric, centre: Float64) -> None:
        if metric not in get_args(Metric):
            raise MixvoxError(f"metric must be 'l2', 'ip' or 'cosine', not {metric!r}")
        self._metric, self._is_l2 = metric, metric == "l2"
        self._queries, self._origin = self._normalize_if_cosine(queries), centre * self._is_l2
        self._approximate_queries = _approximate_vectors(self._queries, self._origin)
        # Each row of these two arrays is one query's max-heap, so its worst candidate is first.
        heap_shape = len(queries), neighbour_count
        self._costs, self._indices = np.full(heap_shape, np.inf), np.full(heap_shape, -1)

    def add_candidates(self, vectors: Float64, first_index: int) -> None:
        """Compare `vectors`, which are numbered consecutively from `first_index`, with every query."""
        vectors = self._normalize_if_cosine(vectors)
        vectors_float32, vector_norms, vector_scale = _approximate_vectors(vectors, self._origin)
        queries_float32, query_norms, query_scale = self._approximate_queries
        for start in range(0, len(self._queries), _QUERIES_PER_BATCH):
            batch = slice(start, start + _QUERIES_PER_BATCH)
            values = queries_float32[batch] @ vectors_float32.T
            products = _ApproximateProducts(values, query_scale * vector_scale, query_norms[batch], vector_norms)
            costs, indices = self._costs[batch], self._indices[batch]
            _prefilter_and_add(self._queries[batch], vectors, products, self._is_l2, first_index, costs, indices)

    def add_candidate_pairs(self, query_indices: Int64, vectors: Float64, vector_indices: Int64) -> None:
        """Compare `vectors[n]`, which is numbered `vector_indices[n]`, with only the query `query_indices[n]`."""
        vectors = self._normalize_if_cosine(vectors)
        _add_pairs(self._queries, query_indices, vectors, vector_indices, self._is_l2, self._costs, self._indices)

    def get_results(self) -> tuple[Float32, Int64]:
        """Return each query's squared distances or inner products, and the vectors' indices, with the best first."""
        order = np.lexsort((self._indices, self._costs))
        costs, indices = (np.take_along_axis(heaps, order, axis=1) for heaps in (self._costs, self._indices))
        return (costs if self._is_l2 else -costs).astype(np.float32), indices

    def _normalize_if_cosine(self, vectors: Float64) -> Float64:
        if self._metric != "cosine":
            return vectors
        norms = np.sqrt(np.vecdot(vectors, vectors))[:, None]
        return np.asarray(vectors / np.where(norms, norms, 1))


@jit.compile_fastmath
def _approximate_vectors(vectors: Float64, origin: Float64) -> tuple[Float32, Float64, float]:
    """Return (vectors − origin) / scale in float32, the norms of vectors − origin, and the scale: their largest."""
    scaled, norms, scale = np.empty(vectors.shape, np.float32), np.empty(len(vectors)), 0.0
    for n in range(len(vectors)):
        norms[n] = math.sqrt(_compute_cost(vectors[n], origin, True))
        scale = max(scale, norms[n])
    scale = scale if scale else 1.0
    for n in range(len(vectors)):
        for k in range(len(origin)):
            scaled[n, k] = (vectors[n, k] - origin[k]) / scale
    return scaled, norms, scale


@jit.compile_fastmath
def _prefilter_and_add(
    queries: Float64,
    vectors: Float64,
    products: _ApproximateProducts,
    is_l2: bool,
    first_index: int,
    heap_costs: Float64,
    heap_indices: Int64,
) -> None:
    """Measure and add each vector whose cost could be below a query's worst, given the rounding error of `products`."""
    product_values, scale, query_norms, vector_norms = products
    relative_error, cross_weight = _FLOAT32_EPSILON * (queries.shape[1] + 4), 2.0 if is_l2 else 1.0
    lower_bounds, square_weight = np.empty(_PREFILTER_GROUP_SIZE), is_l2 * (1 - relative_error)
    for q in range(len(queries)):
        query_term, worst_cost = is_l2 * query_norms[q] ** 2 - _FLOAT32_UNDERFLOW * scale, heap_costs[q, 0]
        norm_weight, product_weight = cross_weight * relative_error * query_norms[q], cross_weight * scale
        for start in range(0, len(vectors), _PREFILTER_GROUP_SIZE):
            norms, group_products = vector_norms[start : start + _PREFILTER_GROUP_SIZE], product_values[q, start:]
            pass_count = 0
            for n in range(len(norms)):
                norm_term = norms[n] * (square_weight * norms[n] - norm_weight)
                lower_bounds[n] = query_term + norm_term - product_weight * group_products[n]
                pass_count += lower_bounds[n] < worst_cost
            for n in range(len(norms) if pass_count else 0):
                if lower_bounds[n] < worst_cost:
                    cost = _compute_cost(queries[q], vectors[start + n], is_l2)
                    _replace_worst(cost, first_index + start + n, heap_costs[q], heap_indices[q])
                    worst_cost = heap_costs[q, 0]


@jit.compile_fastmath_nonallocating
def _add_pairs(
    queries: Float64,
    query_indices: Int64,
    vectors: Float64,
    vector_indices: Int64,
    is_l2: bool,
    heap_costs: Float64,
    heap_indices: Int64,
) -> None:
    for n, q in enumerate(query_indices):
        _replace_worst(_compute_cost(queries[q], vectors[n], is_l2), vector_indices[n], heap_costs[q], heap_indices[q])


@jit.compile_fastmath_nonallocating
def _compute_cost(query: Float64, vector: Float64, is_l2: bool) -> float:
    cost = 0.0
    for k in range(len(query)):
        cost += (query[k] - vector[k]) ** 2 if is_l2 else -query[k] * vector[k]
    return cost


@jit.compile_nonallocating
def _replace_worst(cost: float, index: int, costs: Float64, indices: Int64) -> None:
    """Replace the root of one max-heap with (cost, index) if `cost` is lower. In a tie, the higher index is worse."""
    if cost >= costs[0]:
        return
    node = 0
    while 2 * node + 1 < len(costs):
        child = 2 * node + 1
        if child + 1 < len(costs) and (costs[child + 1], indices[child + 1]) > (costs[child], indices[child]):
            child += 1
        if (costs[child], indices[child]) < (cost, index):
            break
        costs[node], indices[node], node = costs[child], indices[child], child
    costs[node], indices[node] = cost, index
