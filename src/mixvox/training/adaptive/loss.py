"""The fixed perceptual distortion. Each term has one value for each clip, and assumes a reference level of 1.

`original` and `decoded` name the same representation of the two signals throughout.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from mixvox.codecs.adaptive.spec import BIN_COUNT, SAMPLE_RATE
from mixvox.training.adaptive.batch import TELEPHONE_SPEECH, WIDEBAND_SPEECH, Batch
from mixvox.training.adaptive.stft import Stft, compute_stft

# The weight of each term for WIDEBAND_SPEECH, TELEPHONE_SPEECH, NONSPEECH and INACTIVE clips.
TERM_WEIGHTS = {
    "complex_spectrum": (0.9, 1.0, 6.0, 0.15),  # the compressed spectrum with its phase, which measures the waveform
    "magnitude_spectrum": (3.5, 3.5, 5.0, 0.2),  # the same without phase
    "loudness": (0.5, 0.8, 0.03, 0.0),  # modelled on PESQ
    "modulation": (4.4, 4.6, 0.0, 0.0),  # modelled on ESTOI
    "structure": (0.8, 0.6, 0.0, 0.0),  # modelled on ViSQOL
    "band_energy": (0.1, 0.08, 0.2, 0.0),  # over 60 ms
    "long_term_spectrum": (0.03, 0.03, 0.05, 0.12),  # over the whole clip
    "temporal_envelope": (0.45, 0.2, 0.1, 0.01),  # over 8 ms
    "periodicity": (1.8, 1.0, 0.0, 0.0),
    "pitch_pulses": (1.4, 0.6, 0.0, 0.0),  # over 3 ms
}

RIPPLE_WEIGHT = 0.3  # per squared dB
_RIPPLE_BAND_HZ = 1000, 7500
_RIPPLE_TREND_HZ = 400  # the width of the moving average that separates the trend from the ripple

# STFT window lengths in samples, and the hop of each.
_PULSE_WINDOW, _SHORT_WINDOW, _MEDIUM_WINDOW, _LONG_WINDOW = 48, 128, 512, 960
_HOPS = {_PULSE_WINDOW: 24, _SHORT_WINDOW: 64, _MEDIUM_WINDOW: 256, _LONG_WINDOW: BIN_COUNT}

_ENVELOPE_EDGES_HZ = 60, 550, 1100, 1800, 2700, 3800, 5200, 6600, 8000
_PERIODICITY_EDGES_HZ = 700, 1400, 2300, 3400, 5000
_PULSE_EDGES_HZ = 1200, 2500, 4200, 7500
_THIRD_OCTAVE_COUNT, _FIRST_THIRD_OCTAVE_HZ = 15, 150
_GAMMATONE_COUNT = 21

_COMPRESSION_EXPONENT = -0.3  # a gain of power^−0.3 raises each magnitude to the power 0.4
_MIN_ACTIVE_POWER = 0.1  # of a medium window, which is then within 40 dB of loud speech
_BAND_TOLERANCE_DB = 0.5
_ENVELOPE_TOLERANCE_DB = 3
_PULSE_CONTEXT_WINDOWS = 13  # 20 ms
_MODULATION_WINDOWS, _MODULATION_STRIDE = 24, 5  # 384 ms, in medium windows
_NSIM_GAUSSIAN = 0.1065, 0.787, 0.1065


class Distortion(nn.Module):
    # Matrices from the bins of a power spectrum to bands.
    third_octave_bands: Tensor
    gammatone_bands: Tensor  # followed by two rectangular bands
    envelope_bands: Tensor
    periodicity_bands: Tensor
    pulse_bands: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.loudness = _LoudnessDistortion()
        self.register_buffer("third_octave_bands", _build_third_octave_bands())
        self.register_buffer("gammatone_bands", _build_gammatone_bands() * 2 / _LONG_WINDOW)
        self.register_buffer("envelope_bands", _build_bands(_SHORT_WINDOW, _ENVELOPE_EDGES_HZ) * 2 / _SHORT_WINDOW)
        self.register_buffer("periodicity_bands", _build_bands(_LONG_WINDOW, _PERIODICITY_EDGES_HZ))
        self.register_buffer("pulse_bands", _build_bands(_PULSE_WINDOW, _PULSE_EDGES_HZ) * 2 / _PULSE_WINDOW)

    def forward(self, batch: Batch, decoded: Tensor) -> dict[str, Tensor]:
        """Return the unweighted value of each term in TERM_WEIGHTS."""
        stft_pairs = []
        for window_length, hop in _HOPS.items():
            # The long windows start half a hop late, so that each is centred on a frame, whose pitch lag is known.
            start = BIN_COUNT // 2 if window_length == _LONG_WINDOW else 0
            stft_pairs.append([compute_stft(x[:, start:], window_length, hop) for x in (batch.samples, decoded)])
        return self.compute_terms(stft_pairs, batch.kind, batch.pitch_lags)

    def compute_terms(self, stft_pairs: list[list[Stft]], kind: Tensor, pitch_lags: Tensor) -> dict[str, Tensor]:
        """Return the terms, given the original and the decoded STFT for each window. This part can be compiled."""
        complex_error = magnitude_error = torch.zeros((), device=kind.device)
        powers = {}
        for window_length, (original, decoded) in zip(_HOPS, stft_pairs, strict=True):
            powers[window_length] = original.compute_power(), decoded.compute_power()
            if window_length in (_SHORT_WINDOW, _MEDIUM_WINDOW):
                errors = _compute_compressed_errors(original, decoded, *powers[window_length])
                complex_error, magnitude_error = complex_error + errors[0] / 2, magnitude_error + errors[1] / 2

        medium_powers, long_powers = powers[_MEDIUM_WINDOW], powers[_LONG_WINDOW]
        band_powers = [power @ self.gammatone_bands + 2e-7 for power in long_powers]
        is_active = medium_powers[0].sum(-1) > _MIN_ACTIVE_POWER
        terms = {"complex_spectrum": complex_error, "magnitude_spectrum": magnitude_error}
        terms["loudness"] = self.loudness(kind, *medium_powers)
        envelopes = [(power @ self.third_octave_bands + 1e-7).sqrt() for power in medium_powers]
        terms["modulation"] = _compute_modulation_error(is_active, *envelopes)
        terms["structure"] = _compute_structure_error(*(10 * x[..., :_GAMMATONE_COUNT].log10() for x in band_powers))
        terms["band_energy"] = _compute_db_error(_BAND_TOLERANCE_DB, *band_powers)
        long_term_powers = [x.sqrt().mean(1, keepdim=True).square() for x in band_powers]
        terms["long_term_spectrum"] = _compute_db_error(_BAND_TOLERANCE_DB, *long_term_powers)
        envelope_powers = [power @ self.envelope_bands + 3e-6 for power in powers[_SHORT_WINDOW]]
        terms["temporal_envelope"] = _compute_db_error(_ENVELOPE_TOLERANCE_DB, *envelope_powers)
        terms["periodicity"] = self._compute_periodicity_error(pitch_lags, *long_powers)
        pulse_powers = [power @ self.pulse_bands + 1e-5 for power in powers[_PULSE_WINDOW]]
        terms["pitch_pulses"] = _compute_pulse_error(*pulse_powers)
        return terms

    def _compute_periodicity_error(self, pitch_lags: Tensor, original: Tensor, decoded: Tensor) -> Tensor:
        """Return the error in each band's normalised autocorrelation at the pitch lag, given power spectra."""
        window_count, bin_count = original.shape[1:]
        cycles = pitch_lags[:, 2 : 2 + window_count] * torch.arange(bin_count, device=original.device) / _LONG_WINDOW
        comb = (2 * math.pi * cycles.frac()).cos()

        def compute_correlation(power: Tensor) -> Tensor:
            magnitude = (power + 1e-7).sqrt()
            return (magnitude * comb) @ self.periodicity_bands / (magnitude @ self.periodicity_bands + 0.3)

        error = compute_correlation(original) - compute_correlation(decoded)
        return ((error.square() + 0.0025).sqrt() - 0.05).mean((1, 2))


class _LoudnessDistortion(nn.Module):
    """Audible differences in loudness, with extra weight on added sound, in the units of ITU-T P.862 (PESQ).

    The structure and most constants are those of the standard's disturbance model.
    """

    wideband_response: Tensor
    handset_response: Tensor
    bark_bands: Tensor
    band_widths_bark: Tensor
    hearing_threshold: Tensor
    zwicker_exponent: Tensor

    def __init__(self) -> None:
        super().__init__()
        hz = _compute_bin_frequencies(_MEDIUM_WINDOW)
        bark = 13 * (0.00076 * hz).atan() + 3.5 * (hz / 7500).square().atan()
        # The bands are 0.3 to 0.6 Bark wide.
        band_indices = torch.unique(((1 + bark / 24).log() / 0.0128).round(), return_inverse=True)[1]
        membership = functional.one_hot(band_indices)[:, 1:].float()
        band_widths = torch.gradient(bark)[0] @ membership
        centres_hz, centres_bark = (x @ membership / membership.sum(0) for x in (hz, bark))
        # Speech at 93 and 86 dB SPL, through approximations of the filters of P.862.2 and of a telephone's earpiece.
        self.register_buffer("wideband_response", 10**9.3 * hz**4 / (hz**4 + 100.0**4))
        earpiece = hz**4 / (hz**4 + 200.0**4) * hz**2 / (hz**2 + 400.0**2) / (1 + (hz / 3400) ** 40)
        self.register_buffer("handset_response", 10**8.65 * earpiece)
        self.register_buffer("bark_bands", membership * 0.46 / band_widths * 2 / _MEDIUM_WINDOW)
        self.register_buffer("band_widths_bark", band_widths)
        self.register_buffer("hearing_threshold", 10 ** (6.2 * (-centres_hz / 210).exp() - 0.6))
        self.register_buffer("zwicker_exponent", 0.23 * (6 / (centres_bark + 2)).clamp(1, 2) ** 0.15)

    def forward(self, kind: Tensor, original_power: Tensor, decoded_power: Tensor) -> Tensor:
        response = torch.where(kind[:, None, None] == TELEPHONE_SPEECH, self.handset_response, self.wideband_response)
        original, decoded = ((power * response) @ self.bark_bands for power in (original_power, decoded_power))
        original_sones, decoded_sones = self._compute_loudness(original), self._compute_loudness(decoded)
        unmasked = (original_sones - decoded_sones).abs() - 0.22 * torch.minimum(original_sones, decoded_sones)
        disturbance = unmasked.relu() * self.band_widths_bark
        asymmetry = ((decoded + 50) / (original + 50)) ** 1.2
        asymmetric = (disturbance * asymmetry.clamp(max=12) * (asymmetry - 2.5).clamp(0, 1)).sum(-1)
        symmetric = (disturbance.square().sum(-1) * self.band_widths_bark.sum() + 1e-4).sqrt()
        by_window = torch.stack([symmetric, asymmetric]) / ((original.sum(-1) + 1e5) / 1e7) ** 0.04
        by_window = 60 * (by_window / 60).log1p()  # replaces the standard's hard limit, which has no gradient
        # An L6 norm over each syllable, and then an L2 norm over the clip.
        by_syllable = functional.avg_pool1d(by_window**6, 20, 5, padding=10, count_include_pad=False)
        symmetric, asymmetric = ((by_syllable + 1e-9) ** (1 / 3)).mean(-1).sqrt()
        return torch.add(0.1 * symmetric, 0.0309 * asymmetric)

    def _compute_loudness(self, band_power: Tensor) -> Tensor:
        """Return the loudness density in sones, by Zwicker's law."""
        scale = 0.1866 * (2 * self.hearing_threshold) ** self.zwicker_exponent
        return scale * ((0.5 + 0.5 * band_power / self.hearing_threshold) ** self.zwicker_exponent - 1).relu()


def compute_ripple(batch: Batch, decoded: Tensor) -> Tensor:
    """Return the mean square, in dB, of the fine structure that the codec adds to the mean spectrum of speech.

    A fixed pattern, such as the comb of the default pitch lag, is too faint to show in any one clip's distortion.
    """
    original_db, decoded_db = (
        10 * (compute_stft(samples, _LONG_WINDOW, BIN_COUNT).compute_power() + 1e-6).log10()
        for samples in (batch.samples, decoded)
    )
    is_counted = (batch.is_in_conditioning_range & (batch.kind == WIDEBAND_SPEECH)).float()
    change_db = is_counted @ (decoded_db - original_db).mean(1) / is_counted.sum().clamp(min=1)
    radius = _RIPPLE_TREND_HZ * _LONG_WINDOW // SAMPLE_RATE // 2
    trend_db = functional.avg_pool1d(change_db[None], 2 * radius + 1, 1, radius)[0]
    low_bin, high_bin = (frequency_hz * _LONG_WINDOW // SAMPLE_RATE for frequency_hz in _RIPPLE_BAND_HZ)
    return (change_db - trend_db)[low_bin:high_bin].square().mean()


def _compute_bin_frequencies(window_length: int) -> Tensor:
    """Return the frequency in Hz of each bin of an `Stft`."""
    return torch.arange(window_length // 2) * SAMPLE_RATE / window_length


def _build_bands(window_length: int, edges_hz: tuple[int, ...]) -> Tensor:
    """Return the matrix that sums the bins between each pair of adjacent `edges_hz`."""
    frequencies_hz, edges = _compute_bin_frequencies(window_length)[:, None], torch.tensor(edges_hz)
    return ((edges[:-1] <= frequencies_hz) & (frequencies_hz < edges[1:])).float()


def _build_third_octave_bands() -> Tensor:
    frequencies_hz = _compute_bin_frequencies(_MEDIUM_WINDOW).clamp(min=1)
    band_indices = (3 * (frequencies_hz / _FIRST_THIRD_OCTAVE_HZ).log2()).round()
    return (band_indices[:, None] == torch.arange(_THIRD_OCTAVE_COUNT)).float()


def _build_gammatone_bands() -> Tensor:
    """Return the power responses of fourth-order gammatone filters, evenly spaced in ERBs (Glasberg and Moore, 1990).

    The highest is at 6.8 kHz. Two rectangular bands follow, or the codec would learn to drop 7.2 to 8 kHz.
    """
    centres_hz = torch.logspace(math.log10(50 + 229), math.log10(8000 + 229), _GAMMATONE_COUNT + 1)[:-1] - 229
    frequencies_hz = _compute_bin_frequencies(_LONG_WINDOW)[:, None]
    offsets = (frequencies_hz - centres_hz) / (1.019 * (24.7 + centres_hz / 9.265))
    return torch.cat([(1 + offsets.square()) ** -4, _build_bands(_LONG_WINDOW, (7200, 7600, 8000))], 1)


def _compute_compressed_errors(
    original: Stft, decoded: Stft, original_power: Tensor, decoded_power: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the mean squared error between the power-law compressed spectra, with phase and without."""
    original_gain, decoded_gain = (
        (_COMPRESSION_EXPONENT * (power + 1e-6).log()).exp() for power in (original_power, decoded_power)
    )
    total_power = original_gain.square() * original_power + decoded_gain.square() * decoded_power
    complex_error = (total_power - 2 * original_gain * decoded_gain * original.compute_cross_power(decoded)).mean(
        (1, 2)
    )
    magnitude_error = original_gain * (original_power + 1e-6).sqrt() - decoded_gain * (decoded_power + 1e-6).sqrt()
    return complex_error, magnitude_error.square().mean((1, 2))


def _compute_db_error(tolerance_db: float, original: Tensor, decoded: Tensor) -> Tensor:
    """Return the mean pseudo-Huber distance in dB between band powers. It is quadratic below `tolerance_db`."""
    return (((10 * (original / decoded).log10()).square() + tolerance_db**2).sqrt() - tolerance_db).mean((1, 2))


def _compute_pulse_error(original: Tensor, decoded: Tensor) -> Tensor:
    """Return the error in each band's amplitude over 3 ms, relative to the original's power over 20 ms."""
    radius = _PULSE_CONTEXT_WINDOWS // 2
    local_power = functional.avg_pool1d(original.mT, _PULSE_CONTEXT_WINDOWS, 1, radius, count_include_pad=False).mT
    return ((original.sqrt() - decoded.sqrt()).square() / (local_power + 1e-4) + 1).log().mean((1, 2))


def _compute_modulation_error(is_active: Tensor, original: Tensor, decoded: Tensor) -> Tensor:
    """Return 1 minus the correlation of band envelopes over 384 ms of speech, as in ESTOI (Jensen and Taal, 2016)."""
    mask = is_active.float().unfold(1, _MODULATION_WINDOWS, _MODULATION_STRIDE)[:, :, None]

    def normalize_envelopes(envelopes: Tensor) -> Tensor:
        """Return segments with zero mean and unit norm over time, and then over the bands."""
        segments = envelopes.unfold(1, _MODULATION_WINDOWS, _MODULATION_STRIDE)
        means = (segments * mask).sum(-1, keepdim=True) / (mask.sum(-1, keepdim=True) + 1e-3)
        segments = (segments - means) * mask
        segments = segments * (segments.square().sum(-1, keepdim=True) + 1e-5).rsqrt()
        segments = segments - segments.mean(-2, keepdim=True)
        return segments * (segments.square().sum(-2, keepdim=True) + 1e-3).rsqrt()

    return 0.5 * (normalize_envelopes(original) - normalize_envelopes(decoded)).square().sum(-2).mean((1, 2))


def _compute_structure_error(original_db: Tensor, decoded_db: Tensor) -> Tensor:
    """Return 1 minus the local correlation of two spectrograms, as in NSIM (Hines and Harte, 2012)."""
    window_count, band_count = original_db.shape[1:]
    weights = torch.tensor([a * b for a in _NSIM_GAUSSIAN for b in _NSIM_GAUSSIAN], device=original_db.device)
    weights = weights[:, None, None, None]

    def extract_centred_patches(spectrogram: Tensor) -> Tensor:
        """Return the 3 × 3 neighbours of each value, minus their weighted mean."""
        padded = functional.pad(spectrogram[:, None], (1, 1, 1, 1), "replicate")[:, 0]
        patches = torch.stack([padded[:, i : i + window_count, j : j + band_count] for i in range(3) for j in range(3)])
        return patches - (weights * patches).sum(0)

    x, y = extract_centred_patches(original_db), extract_centred_patches(decoded_db)
    x_variance, y_variance, covariance = ((weights * product).sum(0) + 0.02 for product in (x * x, y * y, x * y))
    return (1 - covariance * (x_variance * y_variance).rsqrt()).mean((1, 2))
