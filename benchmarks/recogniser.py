"""Measure how much each quality changes a speech recogniser's output, beside Opus, and the time that decoding takes.

It uses every second clip in DIRECTORY. The recogniser is wav2vec 2.0 (base, 960 h). The features of its layer 6 and its
transcripts are compared with its own results for the originals.
"""

import io
import timeit
from pathlib import Path

import click
import jiwer
import numpy as np
import soundfile
import torch
from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

from mixvox.evaluation.baseline_codecs import MeasuredCodec, Mixvox, Opus
from mixvox.training.corpus import Corpus

SAMPLE_RATE, MODEL_NAME, FEATURE_LAYER = 16000, "facebook/wav2vec2-base-960h", 6
QUALITIES, OPUS_BITRATES = range(3, 10), (12, 16, 24, 32)


class Flac(MeasuredCodec):
    def encode(self, samples):
        soundfile.write(stream := io.BytesIO(), samples, SAMPLE_RATE, format="FLAC")
        return [stream.getvalue()]

    def decode(self, packets, sample_count):
        return soundfile.read(io.BytesIO(packets[0]), dtype="float32")[0]


class Recognizer:
    def __init__(self):
        self.processor = Wav2Vec2Processor.from_pretrained(MODEL_NAME)
        self.model = Wav2Vec2ForCTC.from_pretrained(MODEL_NAME)

    @torch.no_grad()
    def recognize_clips(self, clips):
        """Return the concatenated features of all frames, and the transcript of each clip."""
        inputs = (self.processor(clip, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_values for clip in clips)
        outputs = [self.model(samples, output_hidden_states=True) for samples in inputs]
        transcripts = [self.processor.decode(output.logits[0].argmax(-1)) for output in outputs]
        return torch.cat([output.hidden_states[FEATURE_LAYER][0] for output in outputs]), transcripts


def measure_round_trips(codec, clips):
    """Return the decoded `clips`, their bit rate in kb/s, and the minimum time in seconds to decode all of them."""
    coded = [codec.encode(clip) for clip in clips]

    def decode_clips():
        return [codec.decode(packets, len(clip)) for packets, clip in zip(coded, clips, strict=True)]

    bitrate = sum(map(codec.count_bits, coded)) * SAMPLE_RATE / sum(map(len, clips)) / 1000
    return decode_clips(), bitrate, min(timeit.repeat(decode_clips, number=1, repeat=7))


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, path_type=Path))
def main(directory):
    clips, recognizer = list(Corpus.from_paths([directory]).read_clips(SAMPLE_RATE))[::2], Recognizer()
    original_features, original_transcripts = recognizer.recognize_clips(clips)
    _, flac_bitrate, flac_seconds = measure_round_trips(Flac(), clips)
    print(f"{sum(map(len, original_transcripts))} characters\n| FLAC | {flac_bitrate:.0f} | 0 | 0 | 1 |")
    codecs = {f"Quality {quality}": Mixvox(SAMPLE_RATE, quality=quality, threads=1) for quality in QUALITIES}
    codecs |= {f"Opus at {bitrate}": Opus(SAMPLE_RATE, bitrate) for bitrate in OPUS_BITRATES}
    for name, codec in codecs.items():
        decoded, bitrate, seconds = measure_round_trips(codec, clips)
        features, transcripts = recognizer.recognize_clips(decoded)
        distance = 1 - np.mean(torch.cosine_similarity(original_features, features).numpy())
        cells = bitrate, 100 * distance, 100 * jiwer.cer(original_transcripts, transcripts), seconds / flac_seconds
        print(f"| {name} |", " | ".join(f"{cell:.1f}" for cell in cells), "|", flush=True)


if __name__ == "__main__":
    main()
