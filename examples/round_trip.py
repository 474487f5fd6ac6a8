"""Encode a real recording, decode it again, and print its size and bit rate."""

import wave
from pathlib import Path

import numpy as np

import mixvox

with wave.open(str(Path(__file__).with_name("speech.wav"))) as file:
    samples, sample_rate = np.frombuffer(file.readframes(file.getnframes()), np.int16), file.getframerate()

print("Encoding. The first run on a machine compiles for some seconds.")
mixvox.write("speech.mxv", samples, sample_rate, bitrate=8)
decoded, sample_rate = mixvox.read("speech.mxv", dtype="int16")

with wave.open("decoded.wav", "wb") as file:
    file.setparams((1, 2, sample_rate, len(decoded), "NONE", ""))
    file.writeframes(decoded.tobytes())

info = mixvox.info("speech.mxv")
print(f"{info.duration:.2f} s of speech: {samples.nbytes:,} bytes became {info.size:,}, or {info.bitrate:.1f} kb/s.")
print("Wrote speech.mxv, and decoded it to decoded.wav.")
