"""The model and the constants that both ends of a link use, since a packet does not carry them.

Normative (bit-exact).
"""

from typing import cast

from mixvox.codecs.papers.gmm import DEFAULT_BITS_PER_SAMPLE, MixtureCodec
from mixvox.codecs.registry import find_bundled_model, load_mono_codec
from mixvox.dsp.amplitude_warping import Warping

FIXED_LEVEL = 0.5  # a file stores a level for each block. With this one, the largest gain is that of full-scale noise
_MODEL_HASH = "30371b2b"  # this model is used even if a newer one is bundled


def load_codec_and_warping() -> tuple[MixtureCodec, Warping]:
    """Return the codec, and a fixed spectral amplitude warping.

    The warping's windows span packets, so its exponent cannot depend on the packet size.
    """
    model = find_bundled_model("gmm", _MODEL_HASH)
    assert model is not None
    codec = cast(MixtureCodec, load_mono_codec(model))
    return codec, codec.settings.get_warping(DEFAULT_BITS_PER_SAMPLE)
