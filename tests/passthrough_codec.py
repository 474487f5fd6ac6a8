"""A codec that stores its samples unchanged, so that tests of the container can expect exact results."""

import io

import numpy as np
import pytest

from mixvox import DamagedError
from mixvox.codecs import registry
from mixvox.codecs.adaptive.spec import MODEL_KIND
from mixvox.codecs.per_channel.mono_codec import MonoCodec
from mixvox.codecs.per_channel.wrapper import PerChannelCodec
from mixvox.models.file import ModelFile

MODEL = ModelFile.from_arrays(MODEL_KIND, {"nothing": np.zeros(1)})


class PassthroughCodec(MonoCodec):
    """Stores float32 samples at up to 16 kHz. Given a bit rate, it instead stores zeros of exactly that size."""

    options = {"order": ("forward", "backward")}  # noqa: RUF012

    def get_bitrate_range(self):
        return 4, 64

    def get_coded_rate(self, sample_rate):
        return min(sample_rate, 16000)

    def encode(self, samples, coded_rate, target):
        if target.bitrate:
            target_size = target.bitrate * 1000 / 8 * len(samples) / coded_rate
            return bytes(max(0, round(target_size - target.overhead_bytes)))
        return samples[:: -1 if target.options.get("order") == "backward" else 1].astype("<f4").tobytes()

    def decode(self, payload, sample_count, coded_rate):
        if len(payload) != 4 * sample_count:
            raise DamagedError(f"payload has {len(payload)} bytes; expected {4 * sample_count}")
        return np.frombuffer(payload, "<f4")


@pytest.fixture(autouse=True)
def passthrough_codec(monkeypatch):
    """Replace every codec with `PassthroughCodec`, in the test modules that import this fixture."""
    monkeypatch.setattr(registry, "shipped_model", lambda name: MODEL)
    monkeypatch.setattr(registry, "load_codec", lambda entry, model: PerChannelCodec(PassthroughCodec(model)))


def generate_pcm_noise(frames, channels=None, seed=0):
    """Return float32 noise whose values are exactly representable as 16-bit PCM."""
    shape = (frames,) if channels is None else (frames, channels)
    return (np.random.default_rng(seed).integers(-9000, 9000, shape) / 32768).astype(np.float32)


class ReadCountingStream(io.BytesIO):
    """An in-memory file that counts the calls to `read` and the bytes that they return."""

    read_count = bytes_read = 0

    def read(self, count=-1):
        data = super().read(count)
        self.read_count, self.bytes_read = self.read_count + 1, self.bytes_read + len(data)
        return data
