import numpy as np
import pytest

from mixvox.dsp.mdct import compute_signal_imdct, compute_signal_mdct, compute_signal_mdst_magnitude


@pytest.mark.parametrize(("hop", "length"), [(80, 1), (80, 800), (160, 1001), (158, 400), (442, 2000), (960, 2000)])
def test_transform_matches_its_definition_and_inverts(hop, length):
    samples = np.random.default_rng(0).normal(size=length)
    n, k = np.arange(2 * hop)[:, None], np.arange(hop)
    basis = np.sqrt(2 / hop) * np.sin(np.pi * (n + 0.5) / (2 * hop))
    basis = basis * np.exp(1j * np.pi / hop * (n + 0.5 + hop / 2) * (k + 0.5))
    padded = np.pad(samples, (hop, hop + -length % hop))
    expected = np.lib.stride_tricks.sliding_window_view(padded, 2 * hop)[::hop] @ basis

    np.testing.assert_allclose(compute_signal_mdct(samples, hop), expected.real, atol=5e-6)
    np.testing.assert_allclose(compute_signal_mdst_magnitude(samples, hop), np.abs(expected.imag), atol=5e-6)
    np.testing.assert_allclose(compute_signal_imdct(expected.real.copy(), length), samples, atol=5e-6)
