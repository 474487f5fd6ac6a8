"""Matrix products without BLAS, whose threads would spin in a user's process."""

import os
import subprocess
import sys

import numpy as np
import pytest

from mixvox.kernels.matmul import multiply_matrices

RUN_EVERY_CODEC_SCRIPT = """
import time
import numpy as np
import mixvox

noise = np.random.default_rng(0).normal(0, 0.1, 16000)
vectors = noise.reshape(-1, 32)
quantizer = mixvox.MixtureQuantizer(4, random_state=0).fit(vectors)

def run_every_codec():
    for codec in ("gmm", "ar-gmm", "ar-klt", "mlt"):
        mixvox.decode(mixvox.encode(noise, 8000, codec=codec, threads=1), threads=1)
    encoder, decoder = mixvox.PacketEncoder(), mixvox.PacketDecoder()
    for size, frame in enumerate(noise[:1600].reshape(-1, 160), 40):
        decoder.decode(encoder.encode(frame, size))
        decoder.decode(None)
    for bits in (48, 128):
        quantizer.decode(quantizer.encode(vectors, bits), bits)
        quantizer.decode_stream(quantizer.encode_stream(vectors, bits))

def get_other_threads_cpu_time():
    time.sleep(0.5)  # they spin for a while after their last work
    return time.process_time() - time.thread_time()

run_every_codec()
before = get_other_threads_cpu_time()
run_every_codec()
print(get_other_threads_cpu_time() - before)
"""


@pytest.mark.parametrize("row_count", [1, 5, 6, 7, 40])
def test_product_matches_numpy_and_rows_are_independent(row_count):
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(row_count, 37)).astype(np.float32), rng.normal(size=(37, 112)).astype(np.float32)
    out, last = np.empty((row_count, 112), np.float32), np.empty((1, 112), np.float32)
    multiply_matrices(left, right, out)
    np.testing.assert_allclose(out, left.astype(float) @ right, atol=1e-5)
    multiply_matrices(left[-1:], right, last)
    np.testing.assert_array_equal(last[0], out[-1])


def test_product_raises_when_shapes_do_not_match():
    with pytest.raises(ValueError, match="do not match"):
        multiply_matrices(*np.zeros((3, 20, 20), np.float32))


def test_codecs_do_not_wake_blas_threads():
    threads = {f"{library}_NUM_THREADS": "2" for library in ("OPENBLAS", "MKL", "OMP")}
    seconds = subprocess.check_output([sys.executable, "-c", RUN_EVERY_CODEC_SCRIPT], env=os.environ | threads)
    assert float(seconds) < 0.005  # a thread that is woken once uses ten times that
