"""Simulate a call over loopback UDP, with jitter, packet loss and a changing capacity, and write the received audio.

python examples/call.py [OUTPUT.wav]
"""

import random
import socket
import struct
import sys
import threading
import time
import wave
from pathlib import Path

import numpy as np

import mixvox

LINK = {"codec": "adaptive", "sample_rate": 16000, "frame_ms": 40}
PACKET_SECONDS = LINK["frame_ms"] / 1000
CAPACITIES_KBPS = 24, 12, 8, 16  # one for each quarter of the call
LOSS_PROBABILITY = 0.1
MAX_JITTER_SECONDS = 0.05
# The playout delay is long enough for the next packet to arrive, since that has a copy of a lost one.
PLAYOUT_DELAY_SECONDS = MAX_JITTER_SECONDS + PACKET_SECONDS + 0.03
SEQUENCE_HEADER = struct.Struct(">I")
MAX_DATAGRAM_BYTES = 2048


def send_frames(frames, address, start_time):
    """Send each frame in real time, at the current capacity. Drop or delay each datagram at random."""
    encoder, rng = mixvox.PacketEncoder(**LINK, expected_loss=LOSS_PROBABILITY), random.Random(1)
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        timers = []
        for sequence_number, frame in enumerate(frames):
            time.sleep(max(start_time + sequence_number * PACKET_SECONDS - time.monotonic(), 0))
            kbps = CAPACITIES_KBPS[len(CAPACITIES_KBPS) * sequence_number // len(frames)]
            datagram = SEQUENCE_HEADER.pack(sequence_number) + encoder.encode(frame, kbps * LINK["frame_ms"] // 8)
            if rng.random() >= LOSS_PROBABILITY:
                timers.append(threading.Timer(rng.uniform(0, MAX_JITTER_SECONDS), sender.sendto, (datagram, address)))
                timers[-1].start()
        for timer in timers:
            timer.join()


def receive_frames(receiver, packet_count, start_time):
    """Decode each packet at its playout deadline. Return the samples and the number of lost or late packets."""
    decoder = mixvox.PacketDecoder("int16", **LINK)
    jitter_buffer, frames, missing_count = {}, [], 0
    for sequence_number in range(packet_count):
        deadline = start_time + PLAYOUT_DELAY_SECONDS + sequence_number * PACKET_SECONDS
        while (timeout := deadline - time.monotonic()) > 0:
            receiver.settimeout(timeout)
            try:
                datagram = receiver.recv(MAX_DATAGRAM_BYTES)
            except TimeoutError:
                break
            (received_number,) = SEQUENCE_HEADER.unpack_from(datagram)
            if received_number >= sequence_number:  # an earlier packet has missed its deadline
                jitter_buffer[received_number] = datagram[SEQUENCE_HEADER.size :]
        packet = jitter_buffer.pop(sequence_number, None)
        missing_count += packet is None
        frames.append(decoder.decode(packet, following=jitter_buffer.get(sequence_number + 1)))
    return np.concatenate(frames)[decoder.lag :], missing_count


def main(output_path="heard.wav"):
    with wave.open(str(Path(__file__).with_name("speech.wav"))) as file:
        speech = np.frombuffer(file.readframes(file.getnframes()), "<i2")
    # The first use of the codec compiles or loads its kernels, which must not delay the call.
    encoder = mixvox.PacketEncoder(**LINK)
    mixvox.PacketDecoder(**LINK).decode(encoder.encode(speech[: encoder.frame_length], 40))
    padding = encoder.lag + -(len(speech) + encoder.lag) % encoder.frame_length
    frames = np.pad(speech, (0, padding)).reshape(-1, encoder.frame_length)

    with socket.socket(type=socket.SOCK_DGRAM) as receiver:
        receiver.bind(("127.0.0.1", 0))
        start_time = time.monotonic()
        sender_thread = threading.Thread(target=send_frames, args=(frames, receiver.getsockname(), start_time))
        sender_thread.start()
        received, missing_count = receive_frames(receiver, len(frames), start_time)
        sender_thread.join()

    with wave.open(output_path, "wb") as file:
        file.setparams((1, 2, LINK["sample_rate"], 0, "NONE", ""))
        file.writeframes(received[: len(speech)].astype("<i2").tobytes())
    print(f"{output_path}: {missing_count} of {len(frames)} packets were lost or late")


if __name__ == "__main__":
    main(*sys.argv[1:])
