"""`MixtureQuantizer.search` against a brute-force search of the decoded vectors."""

import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from mixvox import MixtureQuantizer, MixvoxError
from mixvox.quantizers import vectors

BITS = 96
RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(1520, 20)) @ RNG.normal(size=(20, 20))


def build_database(rows=ROWS):
    """Return a quantiser, 20 queries, the codes of 1,000 other rows, and those rows decoded."""
    quantizer = MixtureQuantizer(2, random_state=0).fit(rows[:500])
    codes = quantizer.encode(rows[500:1500], BITS)
    return quantizer, rows[1500:], codes, quantizer.decode(codes, BITS)


def compute_reference_costs(queries, decoded, metric):
    """Return the (queries, rows) squared distances, or the negated inner products or cosine similarities."""
    if metric == "ip":
        return -queries @ decoded.T
    return cdist(queries, decoded, "sqeuclidean") if metric == "l2" else cdist(queries, decoded, "cosine") - 1


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(vectors, "_VALUES_PER_CHUNK", 0)
    monkeypatch.setattr(vectors, "_MIN_ROWS_PER_CHUNK", 170)


@pytest.mark.parametrize("metric", ["l2", "ip", "cosine"])
@pytest.mark.parametrize(
    "transform", [lambda x: x, lambda x: x + 1e4, lambda x: x * 1e-12], ids=["identity", "offset", "scaled"]
)
def test_search_matches_brute_force(metric, transform):
    rows = transform(ROWS).copy()
    rows[670] *= 1e9  # This outlier is the first row of a chunk.
    quantizer, queries, codes, decoded = build_database(rows)
    distances, indices = quantizer.search(queries, codes, BITS, 7, metric)
    costs = compute_reference_costs(queries, decoded, metric)
    np.testing.assert_array_equal(indices, costs.argsort(kind="stable")[:, :7], strict=True)
    np.testing.assert_allclose(distances, np.sort(costs)[:, :7] * (1 if metric == "l2" else -1), rtol=1e-6)


def test_search_is_exact_when_squared_query_underflows():
    quantizer, queries, codes, decoded = build_database()
    _, indices = quantizer.search(queries[:1] * 1e-165, codes, BITS, 3, "ip")
    assert indices[0].tolist() == (decoded @ -queries[0]).argsort()[:3].tolist()


def test_search_orders_ties_by_index_and_pads_with_minus_one():
    quantizer, _, codes, decoded = build_database()
    distances, indices = quantizer.search(decoded[:1], codes[[1, 0, 0, 0]], BITS, 5)
    assert indices.tolist() == [[1, 2, 3, 0, -1]] and distances[0, [0, -1]].tolist() == [0, np.inf]
    assert quantizer.search(decoded[:1], codes[[0] * 400], BITS, 3, "ip")[1].tolist() == [[0, 1, 2]]
    assert quantizer.search(decoded[:0], codes, BITS)[1].shape == (0, 10)


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_search_ranks_only_candidates_when_they_are_given(metric):
    quantizer, queries, codes, decoded = build_database()
    candidates = RNG.integers(-1, 100, (len(queries), 60))  # These include duplicates and −1.
    _, indices = quantizer.search(queries, codes, BITS, 5, metric, candidates=candidates)
    all_costs = compute_reference_costs(queries, decoded, metric)
    for actual, query_candidates, costs in zip(indices, candidates, all_costs, strict=True):
        assert actual.tolist() == sorted(set(query_candidates.tolist()) - {-1}, key=costs.__getitem__)[:5]


def test_search_reads_memory_map_in_chunks(tmp_path):
    quantizer, queries, codes, _ = build_database()
    np.save(tmp_path / "codes.npy", np.tile(codes, (100, 1)))
    expected = quantizer.search(queries, codes, BITS, 1)[1]
    tracemalloc.start()
    actual = quantizer.search(queries, np.load(tmp_path / "codes.npy", mmap_mode="r"), BITS, 2)[1]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (actual == expected + np.array([0, 1000])).all() and peak_bytes < 100 * codes.nbytes / 2


@pytest.mark.parametrize(
    ("keywords", "expected_message"),
    [
        ({"k": 0}, "k must"),
        ({"metric": "l1"}, "'l2', 'ip' or 'cosine'"),
        ({"candidates": np.zeros((3, 4), int)}, r"shape \(20, any\)"),
        ({"candidates": np.full((20, 4), 1000)}, "0 to 999"),
    ],
)
def test_invalid_argument_raises_error_that_names_cause(keywords, expected_message):
    quantizer, queries, codes, _ = build_database()
    with pytest.raises(MixvoxError, match=expected_message):
        quantizer.search(queries, codes, BITS, **keywords)
