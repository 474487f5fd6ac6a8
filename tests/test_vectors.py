"""`MixtureQuantizer`: its distortion, its robustness to unusual data, and its files and pickles."""

import pickle
import pickletools
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from mixvox import DamagedError, MixtureQuantizer, MixvoxError
from mixvox.models.file import ModelFile
from mixvox.models.mixture import fit_mixture
from mixvox.models.regularized_fit import fit_regularized_mixture, refine_variances
from mixvox.quantizers.companded_mixture import CompandedMixtureQuantizer
from mixvox.units import bits_to_bytes

STREAM_HEADER_BYTES = 12


def fit_quantizer(vectors, component_count=4):
    return MixtureQuantizer(component_count, random_state=0).fit(vectors)


def measure_error(quantizer, vectors, bits, stream=False):
    """Return the mean squared error of a round trip in fixed rows or in a stream, and check the coded size."""
    if stream:
        data = quantizer.encode_stream(vectors, bits)
        assert len(data) <= STREAM_HEADER_BYTES + bits_to_bytes(len(vectors) * bits)
        return np.mean((quantizer.decode_stream(data) - vectors) ** 2)
    codes = quantizer.encode(vectors, bits)
    assert (codes.shape, codes.dtype) == ((len(vectors), bits_to_bytes(bits)), np.uint8)
    return np.mean((quantizer.decode(codes, bits) - vectors) ** 2)


@pytest.fixture(scope="module")
def digits():
    """A quantiser and held-out rows, for real uint8 images that have constant columns."""
    images = np.random.default_rng(0).permutation(load_digits().data.astype(np.uint8))
    return fit_quantizer(images[200:]), images[:200]


@pytest.mark.parametrize(("stream", "max_gap_db"), [(False, 1.3), (True, 0.7)])
@pytest.mark.parametrize("bits", [131, 512])
def test_error_on_gaussian_is_near_reverse_water_filling_bound(bits, stream, max_gap_db):
    rng, variances = np.random.default_rng(0), np.geomspace(1, 0.1, 64)
    vectors = rng.normal(size=(6000, 64)) * np.sqrt(variances) @ np.linalg.qr(rng.normal(size=(64, 64)))[0] + 5
    quantizer = fit_quantizer(vectors[500:], 1)
    error, bound = measure_error(quantizer, vectors[:500], bits, stream), np.sqrt(0.1) * 4 ** (-bits / 64)
    assert 0 < 10 * np.log10(error / bound) < max_gap_db
    assert quantizer.predict_distortion(bits, stream=stream) == pytest.approx(error, rel=0.05)


@pytest.mark.parametrize("stream", [False, True])
def test_error_decreases_as_bits_increase(digits, stream):
    errors = [measure_error(*digits, bits, stream) for bits in (1, 2, 5, 16, 33, 64, 80, 99, 256, 700, 5000)]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < 1e-9


@pytest.mark.parametrize("bits", [13, 200])
def test_codes_are_independent_of_batch(digits, bits):
    quantizer, vectors = digits
    codes = quantizer.encode(vectors, bits)
    batches = np.split(vectors.astype(np.float32), [0, 1, 8, 77])
    np.testing.assert_array_equal(np.vstack([quantizer.encode(batch, bits) for batch in batches]), codes)
    np.testing.assert_array_equal(quantizer.decode(codes[5::7], bits), quantizer.decode(codes, bits)[5::7])
    assert np.unpackbits(codes[:, -1:], axis=1).any(axis=0).sum() <= (bits % 8 or 8)


@pytest.mark.parametrize(("row_count", "dimension"), [(500, 1), (500, 7), (40, 301), (30, 768), (2, 20)])
def test_fit_accepts_any_dimension_and_few_rows(row_count, dimension):
    vectors = np.random.default_rng(0).normal(size=(row_count + 30, dimension)).astype(np.float32)
    quantizer = fit_quantizer(vectors[30:], 2)
    for stream in (False, True):
        assert measure_error(quantizer, vectors[:30], 6 * dimension, stream) < (6 if row_count > 2 else 40) * 4.0**-6


@pytest.mark.parametrize("stream", [False, True])
def test_error_is_near_lloyd_max_when_codes_are_too_short_for_components(stream):
    train, test = np.random.default_rng(0).normal(size=(2, 3000, 1))
    quantizer = fit_quantizer(train, 16)
    for bits, lloyd_max_error in enumerate([0.3634, 0.1175, 0.03454, 0.009497, 0.002505], 1):
        assert measure_error(quantizer, test, bits, stream) < 1.15 * lloyd_max_error


@pytest.mark.parametrize(("distinct_count", "component_count"), [(1, 4), (2, 16), (3, 4), (5, 16)])
def test_duplicated_training_rows_are_coded_almost_exactly(distinct_count, component_count):
    vectors = np.repeat(np.random.default_rng(0).normal(size=(distinct_count, 20)), 200, axis=0)
    quantizer = fit_quantizer(vectors, component_count)
    assert max(measure_error(quantizer, vectors, bits, stream) for bits in (20, 80) for stream in (False, True)) < 1e-4


@pytest.mark.parametrize("seed", range(4))
def test_em_keeps_variances_positive_when_duplicate_rows_accumulate_rounding_errors(seed):
    vectors = np.repeat(np.random.default_rng(seed).normal(size=(2, 20)), 450, axis=0)
    assert fit_mixture(vectors, 16, prior_row_count=40).variances.min() > 0


def test_duplicating_training_rows_does_not_increase_error_on_new_rows():
    train, test = np.random.default_rng(0).normal(size=(2, 300, 32))
    baseline_error, duplicated_error = (
        measure_error(fit_quantizer(np.repeat(train, repeat_count, axis=0), 16), test, 64) for repeat_count in (1, 10)
    )
    assert duplicated_error < 1.1 * baseline_error


@pytest.mark.parametrize("row_count", [5, 8, 14, 25])
def test_error_on_new_rows_is_small_when_row_count_is_near_dimension(row_count):
    for seed in range(4):
        train, test = np.split(np.random.default_rng(seed).normal(size=(row_count + 300, 7)), [row_count])
        quantizer = fit_quantizer(train, 16)
        error = measure_error(quantizer, test, 16 * 7)
        assert error < 1e-7
        assert error < 10 * quantizer.predict_distortion(16 * 7)


def test_bits_accepts_unsigned_numpy_integer(digits):
    quantizer, vectors = digits
    codes = quantizer.encode(vectors, np.uint8(128))
    np.testing.assert_array_equal(codes, quantizer.encode(vectors, 128), strict=True)
    np.testing.assert_array_equal(quantizer.decode(codes, np.uint8(128)), quantizer.decode(codes, 128))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_relative_error_is_independent_of_scale(scale):
    vectors = load_digits().data[:400]
    actual = measure_error(fit_quantizer(vectors * scale), vectors * scale, 128) / scale**2
    assert actual == pytest.approx(measure_error(fit_quantizer(vectors), vectors, 128), rel=0.1)


@pytest.fixture(scope="module", params=["white", "few dimensions", "digits"])
def quantizer_and_vectors(request, digits):
    """A quantiser, and held-out rows from the distribution of its training rows."""
    if request.param == "digits":
        return digits[0], digits[1].astype(float)
    train, test = np.split(np.random.default_rng(0).normal(size=(1800, 16 if request.param == "white" else 5)), [1500])
    return fit_quantizer(train), test


DISTRIBUTION_SHIFTS = {
    "scaled by 1.5": lambda x: 1.5 * x,
    "scaled by 5": lambda x: 5 * x,
    "scaled by 1e6": lambda x: 1e6 * x,
    "divided by 30": lambda x: x / 30,
    "negated": lambda x: -x,
    "small offset": lambda x: x + x.std() / 3,
    "large offset": lambda x: x + 10 * x.std(),
    "mixed scales": lambda x: x * np.resize([1, 1, 1, 20, 0.05], len(x))[:, None],
}


@pytest.mark.parametrize("shift", DISTRIBUTION_SHIFTS)
def test_error_falls_with_bits_and_stream_matches_rows_under_distribution_shift(quantizer_and_vectors, shift):
    quantizer, unshifted = quantizer_and_vectors
    vectors = DISTRIBUTION_SHIFTS[shift](unshifted)
    bit_counts = vectors.shape[1] * np.array([1, 2, 8, 16])
    row_errors, stream_errors = (
        np.array([measure_error(quantizer, vectors, bits, stream) for bits in bit_counts]) for stream in (False, True)
    )
    assert (stream_errors < 1.1 * row_errors).all()
    power = max(np.mean(vectors**2), np.mean(unshifted**2))
    assert row_errors[-1] < 10 ** (-6.5) * power
    assert stream_errors[-1] < 4 * 4.0**-16 * power  # The bound for white noise of this power is 4^−16 times it.


def test_long_rows_gain_6_db_per_bit_up_to_max_bits_per_dimension():
    train, test = np.split(np.random.default_rng(0).normal(size=(2050, 300)), [2000])
    assert measure_error(fit_quantizer(train, 1), test, 24 * 300) < 2 * 4.0**-24


@pytest.mark.parametrize("shift", [None, *DISTRIBUTION_SHIFTS])
@pytest.mark.parametrize("relative_distortion", [0.5, 1e-2, 1e-8])
def test_stream_meets_distortion_target_in_any_batch(quantizer_and_vectors, shift, relative_distortion):
    quantizer, unshifted = quantizer_and_vectors
    vectors = DISTRIBUTION_SHIFTS[shift](unshifted) if shift else unshifted
    distortion = relative_distortion * vectors.var(axis=0).mean()
    decoded, *decoded_batches = (
        quantizer.decode_stream(quantizer.encode_stream(batch, distortion=distortion))
        for batch in (vectors, *np.split(vectors, [0, 1, 77]))
    )
    np.testing.assert_array_equal(np.vstack(decoded_batches), decoded)
    assert (0.5 if relative_distortion == 1e-8 else 0.1) < np.mean((decoded - vectors) ** 2) / distortion < 1.05


@pytest.mark.parametrize(
    ("sentinel", "outlier_count", "max_error_ratio"),
    [(300, 1, 1.1), (-9999, 6, 1.1), (1e9, 1, 1.1), (1e12, 2, 1.6), (1e9, 100, 3)],
)
def test_training_outliers_degrade_neither_their_own_rows_nor_others(sentinel, outlier_count, max_error_ratio):
    train, test = np.random.default_rng(0).normal(size=(2, 1000, 16))
    baseline_quantizer = fit_quantizer(train, 2)
    train[:outlier_count, 3] = sentinel
    quantizer = fit_quantizer(train, 2)
    for stream in (False, True):
        for bits in (32, 64, 128, 256):
            expected = measure_error(baseline_quantizer, test, bits, stream)
            assert measure_error(quantizer, test, bits, stream) < 1.1 * expected
            assert measure_error(quantizer, train, bits, stream) < max_error_ratio * expected
    assert np.mean((quantizer.decode_stream(quantizer.encode_stream(train, distortion=0.01)) - train) ** 2) < 0.0105


def test_training_value_beyond_limit_fails_only_when_its_row_is_encoded():
    train = np.random.default_rng(0).normal(size=(500, 16))
    train[7, 3] = np.finfo(np.float32).max
    quantizer = fit_quantizer(train, 2)
    assert measure_error(quantizer, train[8:], 128) < 1e-4
    with pytest.raises(MixvoxError, match="standard deviations"):
        quantizer.encode(train, 128)


@pytest.mark.parametrize("bits", [16, 21, 83, 128])
def test_escape_codes_are_independent_of_batch(digits, bits):
    quantizer, unshifted = digits
    vectors = DISTRIBUTION_SHIFTS["mixed scales"](unshifted[:40])
    codes = quantizer.encode(vectors, bits)
    np.testing.assert_array_equal(np.vstack([quantizer.encode(row[None], bits) for row in vectors]), codes)
    decoded = quantizer.decode(codes, bits)
    np.testing.assert_array_equal(quantizer.decode(codes[3::5], bits), decoded[3::5])
    assert decoded[3::5].std() > 5 * unshifted.std()


@pytest.mark.parametrize("library", ["ml_dtypes", "torch"])
@pytest.mark.parametrize("dtype_name", ["bfloat16", "float8_e5m2"])
def test_fit_and_encode_accept_float_types_that_numpy_lacks(digits, library, dtype_name):
    module = pytest.importorskip(library)
    vectors = np.exp2(digits[1] // 4, dtype=np.float32)  # Small powers of two are exact in every type.
    dtype = getattr(module, dtype_name)
    converted = module.tensor(vectors).to(dtype) if library == "torch" else vectors.astype(dtype)
    expected = fit_quantizer(vectors).encode(vectors, 100)
    np.testing.assert_array_equal(fit_quantizer(converted).encode(converted, 100), expected)


def test_cr_mdl_variances_reduce_companded_error_on_heavy_tails():
    rng = np.random.default_rng(0)
    train, test = rng.laplace(size=(2, 4000, 4)) * [8, 4, 2, 1]
    ml_mixture = fit_regularized_mixture(train, 1, rng)
    coders = (CompandedMixtureQuantizer(mixture, 32) for mixture in (ml_mixture, refine_variances(ml_mixture, train)))
    ml_error, cr_mdl_error = (np.mean((coder.decode(coder.encode(test)) - test) ** 2) for coder in coders)
    assert cr_mdl_error < ml_error / 4


def test_quantizer_supports_save_pickle_and_clone(digits, tmp_path):
    quantizer, vectors = digits
    quantizer.save(tmp_path / "model")
    for restored in (MixtureQuantizer.load(tmp_path / "model"), pickle.loads(pickle.dumps(quantizer))):
        assert (restored.n_components, restored.n_features_in_) == (4, 64)
        np.testing.assert_array_equal(restored.encode(vectors, 100), quantizer.encode(vectors, 100))
    check_is_fitted(quantizer)
    with pytest.raises(NotFittedError):
        check_is_fitted(clone(quantizer))
    clones = [clone(quantizer).set_params(n_components=2).fit(vectors) for _ in range(2)]
    assert clones[0].encode_stream(vectors, 50) == clones[1].encode_stream(vectors, 50)
    with pytest.raises(DamagedError, match="another model"):
        quantizer.decode_stream(clones[0].encode_stream(vectors, 50))


def test_saved_model_uses_stored_names(digits, tmp_path):
    digits[0].save(path := tmp_path / "model")
    model = ModelFile.load(path)
    assert (model.kind, list(model.settings)) == ("vectors-2", ["spread"])
    assert set(model.arrays) == {
        *("weights", "means", "variances", "bases"),
        *("single_weights", "single_means", "single_variances", "single_bases"),
        *("companded_variances", "single_wins", "centre", "bounds", "anchors"),
    }


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda quantizer, x: MixtureQuantizer().encode(x, 8), "not fitted"),
        (lambda quantizer, x: MixtureQuantizer(0).fit(x), "n_components"),
        (lambda quantizer, x: fit_quantizer(x[:1]), "2 or more rows"),
        (lambda quantizer, x: fit_quantizer(x * np.nan), r"NaN or infinity: got nan at \[0, 0\]"),
        (lambda quantizer, x: quantizer.encode(x[0], 8), "shape"),
        (lambda quantizer, x: quantizer.encode(x[:, 1:], 8), "63 features"),
        (lambda quantizer, x: quantizer.encode(x * 1e20, 8), "standard deviations"),
        (lambda quantizer, x: quantizer.encode(x, 7.5), "bits must be an integer from 1 to 131072, not 7.5"),
        (lambda quantizer, x: quantizer.decode(quantizer.encode(x, 8), 16), "codes of 16 bits"),
        (lambda quantizer, x: quantizer.encode_stream(x), "either.* got bits=None, distortion=None"),
        (lambda quantizer, x: quantizer.decode_stream(quantizer.encode_stream(x, 80)[:-1]), "damaged"),
    ],
)
def test_invalid_argument_raises_error_that_names_cause(digits, call, expected_message):
    with pytest.raises(MixvoxError, match=expected_message):
        call(*digits)


@pytest.mark.parametrize("name", ["weights", "variances", "companded_variances", "bases", "bounds"])
def test_load_rejects_model_with_invalid_array(digits, tmp_path, name):
    digits[0].save(path := tmp_path / "model")
    model = ModelFile.load(path)
    invalid_array = model.arrays[name][:1] if name == "bounds" else -9 * model.arrays[name]
    path.write_bytes(ModelFile.from_arrays(model.kind, {**model.arrays, name: invalid_array}, **model.settings).data)
    with pytest.raises(MixvoxError, match=f"no valid '{name}': expected"):
        MixtureQuantizer.load(path)


# Any float32, the stored steps of trellis streams, and the stored widths of fixed rows.
HEADER_PARAMETERS = st.floats(width=32) | st.integers(20, 124).map(lambda n: -(2.0**n)) | st.integers(-130, 0)


@settings(deadline=None, derandomize=True)
@given(st.binary(min_size=16, max_size=16) | st.just(b"\xff" * 16), st.integers(0, 200), HEADER_PARAMETERS)
def test_arbitrary_bytes_decode_to_finite_values_or_raise_damaged_error(digits, data, row_count, parameter):
    quantizer, _ = digits
    for bits in (64, 128):
        assert np.isfinite(quantizer.decode(np.frombuffer(data[: bits // 8], np.uint8)[None], bits)).all()
    body = struct.pack("<If", row_count, parameter) + data
    checksum = struct.pack("<I", zlib.crc32(body, int(quantizer._model.file.hash, 16)))
    try:
        decoded = quantizer.decode_stream(checksum + body)
    except DamagedError:
        return
    assert decoded.shape == (row_count, 64)
    assert np.isfinite(decoded).all()


def test_pickle_contains_only_parameters_and_model_file(tmp_path):
    quantizer = MixtureQuantizer(2, random_state=0)
    assert pickle.loads(pickle.dumps(quantizer)).get_params() == quantizer.get_params()
    vectors = np.random.default_rng(0).normal(size=(300, 20))
    quantizer.fit(vectors).encode(vectors, 128)
    quantizer.save(tmp_path / "model")
    pickle_data, model_data = pickle.dumps(quantizer), (tmp_path / "model").read_bytes()
    assert model_data in pickle_data and len(pickle_data) < len(model_data) + 200
    assert [opcode.name for opcode, _, _ in pickletools.genops(pickle_data)].count("STACK_GLOBAL") == 1
