"""The sample rates, durations and sizes that each codec's packets can have."""

from typing import NamedTuple

from mixvox.errors import MixvoxError

_GMM_FRAME_MS = 20

_ADAPTIVE_SAMPLE_RATES = 8000, 16000, 24000, 48000
_ADAPTIVE_FRAME_MS = 20, 40, 60
_DEFAULT_ADAPTIVE_SAMPLE_RATE = 16000
_DEFAULT_ADAPTIVE_FRAME_MS = 40
_ADAPTIVE_HOP_MS = 20
_ADAPTIVE_KBPS_LIMITS = 4, 128


class PacketConfiguration(NamedTuple):
    sample_rate: int
    samples_per_packet: int
    sizes: range  # in bytes
    algorithmic_delay: int  # in samples, in addition to `samples_per_packet`


GMM_CONFIGURATION = PacketConfiguration(
    sample_rate=8000, samples_per_packet=160, sizes=range(10, 161), algorithmic_delay=256
)


def create_configuration(codec: str, sample_rate: int | None, frame_ms: int | None) -> PacketConfiguration:
    """Return the configuration for these arguments, where None selects the default, or raise if one is invalid."""
    if codec == "gmm":
        _check_gmm_argument("sample_rate", sample_rate, GMM_CONFIGURATION.sample_rate)
        _check_gmm_argument("frame_ms", frame_ms, _GMM_FRAME_MS)
        return GMM_CONFIGURATION
    if codec != "adaptive":
        raise MixvoxError(f"codec must be 'gmm' or 'adaptive' for packets: got {codec!r}")
    sample_rate = _resolve_choice("sample_rate", sample_rate, _ADAPTIVE_SAMPLE_RATES, _DEFAULT_ADAPTIVE_SAMPLE_RATE)
    frame_ms = _resolve_choice("frame_ms", frame_ms, _ADAPTIVE_FRAME_MS, _DEFAULT_ADAPTIVE_FRAME_MS)
    min_bytes, max_bytes = (kbps * frame_ms // 8 for kbps in _ADAPTIVE_KBPS_LIMITS)
    return PacketConfiguration(
        sample_rate=sample_rate,
        samples_per_packet=sample_rate * frame_ms // 1000,
        sizes=range(min_bytes, max_bytes + 1),
        algorithmic_delay=sample_rate * _ADAPTIVE_HOP_MS // 1000,
    )


def _check_gmm_argument(keyword: str, value: int | None, expected: int) -> None:
    if value not in (None, expected):
        raise MixvoxError(
            f'{keyword} must be {expected} for gmm packets: got {value!r}; for other values, pass codec="adaptive"'
        )


def _resolve_choice(keyword: str, value: int | None, choices: tuple[int, ...], default: int) -> int:
    """Return `value`, or `default` if it is None. Raise if it is not one of `choices`."""
    if value is None:
        return default
    if value not in choices:
        raise MixvoxError(f"{keyword} must be one of {', '.join(map(str, choices))}: got {value!r}")
    return int(value)
