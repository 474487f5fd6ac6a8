"""Loading of the model that both ends of a link use."""

from mixvox.codecs import registry
from mixvox.codecs.adaptive.codec import AdaptiveCodec
from mixvox.codecs.adaptive.model import PackedModel
from mixvox.container.settings import ModelSource, load_model
from mixvox.errors import MixvoxError


def load_packet_model(source: ModelSource | None) -> PackedModel:
    """Return the model from `source`, or the bundled streaming model if it is None.

    A packet does not identify its model, so the bundled streaming model must never be replaced.
    """
    model = registry.load_streaming_model() if source is None else load_model(source)
    if not registry.get_model_entry(model).can_encode:
        raise registry.create_decode_only_error(model)
    if not isinstance(codec := registry.load_mono_codec(model), AdaptiveCodec):
        raise MixvoxError(f"model {model.hash} is for the codec '{model.kind}', not 'adaptive'")
    return codec.packed_model
