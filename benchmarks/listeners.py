"""Compare the default codec with Opus on the speech in DIRECTORY, by two learned metrics that are in no training loss.

Distill-MOS (Stahl and Gamper, 2025) predicts a mean opinion score without a reference signal. The other metric is the
cosine distance between the layer 6 features of wav2vec 2.0 for the original and for the decoded speech. This script
also requires `pip install --no-deps distillmos xls_r_sqa`.
"""

import sys
from functools import cache
from pathlib import Path
from types import ModuleType

import click
import numpy as np
import torch
from quality import MIXVOX_BITRATES, OPUS_BITRATES, compute_bitrate_ratio
from transformers import Wav2Vec2Model

from mixvox.evaluation.baseline_codecs import Mixvox, Opus
from mixvox.training.corpus import Corpus

SAMPLE_RATE = 16000
# Each metric reads this many samples at the start of a clip. The first is the window of Distill-MOS.
MOS_SAMPLE_COUNT, FEATURE_SAMPLE_COUNT = 122_880, 4 * SAMPLE_RATE


@cache
def load_distill_mos():
    sys.modules["torchaudio"] = ModuleType("torchaudio")  # distillmos imports it, but only its command line uses it.
    from distillmos import ConvTransformerSQAModel

    del sys.modules["torchaudio"]
    return ConvTransformerSQAModel().eval()


@torch.no_grad()
def predict_mos(samples):
    return load_distill_mos()(torch.from_numpy(samples[None, :MOS_SAMPLE_COUNT])).item()


class LearnedMetrics:
    def __init__(self, clips):
        self.wav2vec = Wav2Vec2Model.from_pretrained("facebook/wav2vec2-base-960h", num_hidden_layers=6).eval()
        self.clips, self.original_features = clips, [self.compute_features(clip) for clip in clips]

    def compute_features(self, samples):
        standardized = torch.from_numpy((samples - samples.mean()) / samples.std())
        return self.wav2vec(standardized[None, :FEATURE_SAMPLE_COUNT]).last_hidden_state[0]

    def measure_point(self, codec):
        """Print and return the measured kb/s, the mean MOS, and the mean of −10 log10(the features' distance)."""
        rows = []
        for clip, original_features in zip(self.clips, self.original_features, strict=True):
            decoded, bit_count = codec.run_round_trip(clip)
            distance = 1 - torch.cosine_similarity(original_features, self.compute_features(decoded)).mean().item()
            rows.append((bit_count, predict_mos(decoded), -10 * np.log10(distance)))
        mean_bit_count, mos, similarity_db = np.mean(rows, axis=0)
        bitrate = mean_bit_count * SAMPLE_RATE / np.mean([len(clip) for clip in self.clips]) / 1000
        print(f"| {codec.name} | {bitrate:.1f} | {mos:.2f} | {similarity_db:.1f} |", flush=True)
        return bitrate, mos, similarity_db


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, path_type=Path))
@torch.no_grad()
def main(directory):
    clips = [clip[:MOS_SAMPLE_COUNT] for clip in Corpus.from_paths([directory]).read_clips(SAMPLE_RATE)]
    measure_point = LearnedMetrics(clips).measure_point
    mixvox_points = np.array([measure_point(Mixvox(SAMPLE_RATE, bitrate)) for bitrate in MIXVOX_BITRATES[:-1]])
    opus_points = np.array([measure_point(Opus(SAMPLE_RATE, bitrate)) for bitrate in OPUS_BITRATES[SAMPLE_RATE]])
    mos_ratio, feature_ratio = (compute_bitrate_ratio(mixvox_points, opus_points, column) for column in (1, 2))
    print(f"Share of Opus's bits: Distill-MOS {mos_ratio:.2f} wav2vec 2.0 {feature_ratio:.2f}")


if __name__ == "__main__":
    main()
