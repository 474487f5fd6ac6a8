"""An independent NumPy decoder for the `adaptive` payload and packets, which checks that their format pages suffice.

It uses no code from the package. It follows docs/formats/adaptive.md section by section, and keeps that page's symbols
and literal constants.
"""

import zlib
from functools import cache
from types import SimpleNamespace

import numpy as np

KNOTS = np.cumsum([0, *[2] * 4, *[4] * 8, *[8] * 7, *[16] * 10, 32, 32])
BINS = np.arange(320)

# Notation


def clip_scalar(x, low, high):
    return min(max(x, low), high)


def apply_relu(x):
    return np.maximum(x, 0)


def soft_clip(x):
    return x / np.sqrt(1 + x * x)


def compute_log2q8(n):
    e = np.frexp(n)[1].astype(int) - 1
    f = (256 * n >> e) - 256
    return 256 * e + f + (89 * f * (256 - f) >> 16)


def clamp_magnitude(q):
    return np.minimum(np.abs(q), 2**19)


def compute_logmag(q, m):
    return compute_log2q8(1 + m * clamp_magnitude(q))


def compute_group_log_sums(q):
    return compute_log2q8(1 + clamp_magnitude(q).reshape(20, 16).sum(axis=1))


def interpolate_curve(knot_values):
    return np.interp(BINS, KNOTS, np.clip(knot_values, -8191, 8191))


def interpolate_integer_curve(knot_values):
    return np.floor(interpolate_curve(knot_values)).astype(int)


def compute_phase(lag):
    return ((2 * BINS + 1) * (65536 * lag // 1280) + 32768) % 65536 - 32768


def compute_comb(lag):
    return 256 - (np.abs(compute_phase(lag)) >> 6)


def compute_detuning(lag):
    return np.clip(compute_phase(lag) * (163840 // lag) >> 16, -512, 512)


def shift_bins(x, offsets):
    """Return, for each of `offsets`, the value of `x` that many bins above each bin, or 0 outside the core band."""
    return [np.pad(x, 4)[4 + offset :][:320] for offset in offsets]


def has_large_prime_factor(number):
    for divisor in range(2, 20):
        while number % divisor == 0:
            number //= divisor
    return number > 1


POSITION = interpolate_integer_curve(8 * np.arange(32))


class RangeDecoder:
    """The section "Range decoding", for one stream."""

    def __init__(self, data, tensors):
        self.unread_bytes, self.tensors, self.range, self.code = iter(data), tensors, 2**56, 0
        self.shift_in_bytes(7)

    def shift_in_bytes(self, count):
        for _ in range(count):
            self.code = self.code << 8 | next(self.unread_bytes, 0)

    def peek_target(self):
        return min(self.code // (self.range >> 24), 2**24 - 1)

    def consume_interval(self, a, b):
        u = self.range >> 24
        self.range = u * (b - a)
        self.code = min(self.code - u * a, self.range - 1)
        while self.range < 2**40:
            self.range <<= 16
            self.shift_in_bytes(2)

    def read_bypass_bits(self, count):
        value = 0
        for w in [16] * (count // 16) + [count % 16] * (count % 16 > 0):
            x = self.peek_target() >> (24 - w)
            self.consume_interval(x << (24 - w), (x + 1) << (24 - w))
            value = value << w | x
        return value

    def read_escape_value(self):
        w = 0
        while self.read_bypass_bits(1):
            w += 1
        return 2**w + self.read_bypass_bits(w) - 1

    def read_flag(self, logit):
        a = 512 * int(self.tensors["flag_table"][clip_scalar(((logit + 16) >> 5) + 96, 0, 192)])
        is_set = self.peek_target() >= a
        self.consume_interval(*((a, 2**24) if is_set else (0, a)))
        return is_set

    def read_integer(self, log_scale, shape, mean=0):
        centre = (int(mean) + 128) >> 8
        o = (int(mean) - 256 * centre + 16) >> 5
        i = max((int(log_scale) + 1168) >> 5, 0)
        n = min(max(i - 45, 0) >> 3, 36)
        starts = [512 * x for x in self.tensors["value_table"][abs(o), min(i - 8 * n, 52), shape].tolist()] + [2**24]
        j = int(np.searchsorted(starts, self.peek_target(), "right")) - 1
        self.consume_interval(starts[j], starts[j + 1])
        h = j - 15
        if j == 31:
            e = self.read_escape_value()
            h = ((e >> 1) + 16) * (-1) ** e
        x = clip_scalar(h, -(2 ** (40 - n)), 2 ** (40 - n)) * 2**n + self.read_bypass_bits(n) - (2**n >> 1)
        return centre - x if o < 0 else centre + x


class HeaderReader:
    """The fields of the section "Payload header", and the streams that follow them."""

    def __init__(self, payload):
        self.payload, self.offset = payload, 0

    def read_bytes(self, count):
        self.offset += count
        return self.payload[self.offset - count : self.offset]

    def read_field(self):
        (byte,) = self.read_bytes(1)
        return byte if byte < 128 else byte - 128 + 128 * self.read_field()

    def read_fields(self, count):
        return [self.read_field() for _ in range(count)]

    def read_runs(self, frame_count):
        run_lengths = self.read_fields(self.read_field())
        return np.repeat(self.read_fields(len(run_lengths) + 1), [*run_lengths, frame_count - sum(run_lengths)])


class ReferenceDecoder:
    """Decodes at one coded rate, with one model. A frame is a namespace, to which each section adds its results."""

    def __init__(self, tensors, sample_rate):
        self.tensors, self.sample_rate = {name: tensor.astype(int) for name, tensor in tensors.items()}, sample_rate
        self.hop = 2 * max(n for n in range(1, sample_rate // 100 + 1) if not has_large_prime_factor(n))
        self.present_bin_count = min(self.hop, 320)
        subband_starts = [*range(320, 640, 40), *range(640, 960, 80), *range(960, self.hop, 240)]
        self.subband_edges = [start for start in subband_starts if start < self.hop] + [self.hop]

    def decode(self, payload, sample_count):
        header, guard = HeaderReader(payload), self.sample_rate // 50
        silences = np.cumsum(header.read_fields(2 * header.read_field()), dtype=int).reshape(-1, 2)
        silence_values = np.array(header.read_fields(len(silences)), np.uint32).view(np.float32)
        is_coded = np.ones(sample_count, bool)
        for start, stop in silences:
            is_coded[start + guard : stop - guard] = False
        frame_count = -(-is_coded.sum() // self.hop) + 1
        headroom = header.read_field()
        attenuations, rate_parameters = header.read_runs(frame_count), header.read_runs(frame_count) - 1280
        layer_size = header.read_field()
        layer_gain = self.compute_gain(header.read_field()) if layer_size else 0
        slice_sizes = [*header.read_fields((frame_count - 1) // 64), len(payload)]

        layer_indices = np.zeros((-(-(frame_count - 1) // 16) + 1, 16 * self.hop))
        if layer_size:
            read_low_frequency_layer(RangeDecoder(header.read_bytes(layer_size), self.tensors), layer_indices)
        frames = [self.create_frame(*pair) for pair in zip(attenuations, rate_parameters.tolist(), strict=True)]
        for first_frame, size in zip(range(0, frame_count, 64), slice_sizes, strict=True):
            self.read_slice(RangeDecoder(header.read_bytes(size), self.tensors), frames[first_frame : first_frame + 64])

        coded_samples = self.synthesize_signal(frames, zlib.crc32(payload))[self.hop :][: is_coded.sum()]
        coded_samples += invert_transform(layer_gain * layer_indices, bin_count=64)[16 * self.hop :][: is_coded.sum()]
        samples, peak = np.zeros(sample_count), 2 ** (8 - headroom / 16)
        samples[is_coded] = coded_samples.clip(-peak, peak)
        for (start, stop), value in zip(silences, silence_values, strict=True):
            samples[start:stop] = value
        return samples

    def decode_packets(self, packets, frames_per_packet):
        """Return the samples of `packets`, none of which is lost, following docs/formats/adaptive-packets.md."""
        frames = []
        for packet in packets:
            stream = RangeDecoder(packet, self.tensors)
            assert stream.read_flag(1536)
            attenuation = 32 + 4 * stream.read_bypass_bits(4)
            rate_parameter = clip_scalar(8 * stream.read_integer(1152, 2, -2048), -768, 1536)
            rate_parameters = [rate_parameter] * frames_per_packet
            if stream.read_flag(-256):
                rate_parameters[:0] = [rate_parameter - 32 * (1 + stream.read_bypass_bits(3))] * frames_per_packet
            packet_frames = [self.create_frame(attenuation, c) for c in rate_parameters]
            self.read_slice(stream, packet_frames)
            packet_frames[-1].is_packet_end = True
            frames += packet_frames[-frames_per_packet:]
        return self.synthesize_signal(frames, seed=0)[: -self.hop].clip(-1, 1)

    def apply_layer(self, name, x):
        weights = self.tensors[name]
        return np.clip((x @ weights[:-1] + 256 * weights[-1] + 2048) >> 12, -32768, 32767)

    def apply_network(self, name, x):
        return self.apply_layer(f"{name}_out", apply_relu(self.apply_layer(f"{name}_in", x)))

    def compute_gain(self, attenuation):
        return 2 ** (8 - attenuation / 4) * np.sqrt(self.hop / 320)

    def create_frame(self, attenuation, rate_parameter):
        r = clip_scalar(rate_parameter, -448, 256)
        f = 2 * (rate_parameter - r)
        return SimpleNamespace(
            r=r,
            f=f,
            max_log_step=(2816 - 7 * r) // 4 - f - clip_scalar(3 * f, 0, 1152),
            inverse_latent_step=1152 + 2 * r,
            gain=self.compute_gain(attenuation),
            is_packet_end=False,
        )

    # Parsing

    def read_slice(self, stream, frames):
        self.read_latents(stream, frames)
        self.read_coefficients(stream, frames)
        self.read_high_band(stream, frames)

    def read_latents(self, stream, frames):
        latent_count = self.tensors["start_out"].shape[1] // 2
        bandwidth, lag = 512 * (320 - self.present_bin_count) // 320, 112
        y = y1 = y2 = average = np.zeros(latent_count, int)
        for frame in frames:
            average = average + ((y - average) >> 3)
            y, y1, y2, is_first = np.zeros(latent_count, int), y, y1, frame is frames[0]
            for n in range(latent_count):
                if is_first and n % (latent_count // 4) == 0:
                    means, scales = np.split(self.apply_network("start", np.hstack([y, frame.r, bandwidth])), 2)
                mean = means[n] * frame.inverse_latent_step >> 8
                z = stream.read_integer(2 * scales[n] + (3 * frame.r >> 2), 2, mean)
                y[n] = (clip_scalar(z, -255, 255) * (2**24 // frame.inverse_latent_step) + 128) >> 8

            inputs = np.hstack([y, y1, y2, average, frame.r, bandwidth, 256 * is_first, 4 * lag - 512])
            hidden = apply_relu(self.apply_layer("trunk_in", inputs))
            frame.y, frame.h = y, apply_relu(self.apply_layer("trunk", hidden))
            outputs = self.apply_layer("trunk_out", np.hstack([frame.h, y]))
            step_values, lag_parameters, means, scales = np.split(outputs, [32, 34, 34 + latent_count])
            if stream.read_flag(4 * (lag_parameters[0] - 256)):
                frame.lag = 32 + stream.read_bypass_bits(8)
            else:
                frame.lag = clip_scalar(lag + stream.read_integer(2 * lag_parameters[1], 0), 32, 287)
            frame.lag_change, lag = abs(frame.lag - lag), frame.lag

            nominal = np.clip(2 * step_values - (3 * frame.r >> 1) - 20 * np.arange(32), -3584, 1536)
            frame.log_steps = np.minimum(nominal - frame.f, frame.max_log_step)
            frame.reductions = nominal - frame.log_steps

    def read_coefficients(self, stream, frames):
        magnitude = average = np.full(320, -1536)
        group_magnitudes, q = np.zeros(20, int), np.zeros(320, int)
        for frame, previous in zip(frames, [None, *frames], strict=False):
            predictor_inputs = shift_bins((-1) ** BINS * np.sign(q) * clamp_magnitude(q), range(-3, 4))
            step, reduction = interpolate_integer_curve(frame.log_steps), interpolate_integer_curve(frame.reductions)
            conditions = 4 * frame.lag - 512, 32 * min(frame.lag_change, 16), frame.f >> 2, frame.r
            outputs = self.apply_network("context", np.hstack([frame.h, group_magnitudes, conditions]))
            curves, logits = map(interpolate_integer_curve, outputs[:128].reshape(4, 32)), outputs[128:].reshape(2, 20)
            log_scale, comb_strength, context_feature, prediction_feature = curves

            flags = np.zeros(22, int)  # with a group that is not significant at each end
            for g in range(-(-self.present_bin_count // 16)):
                flags[g + 1] = stream.read_flag(4 * logits[flags[g], g] + 2 * reduction[16 * g])

            comb_term = comb_strength * compute_comb(frame.lag) >> 8
            magnitude_inputs = shift_bins((magnitude - step - reduction) >> 1, range(-2, 3))
            context_inputs = [*magnitude_inputs, *shift_bins((average - step - reduction) >> 1, range(-1, 2))]
            context_inputs += [comb_term, log_scale, context_feature, reduction >> 1, POSITION]
            context_inputs += [(256 * (flags[:-2] + flags[2:] - 1)).repeat(16)]
            gate_inputs = [*magnitude_inputs, log_scale, POSITION, prediction_feature, compute_detuning(frame.lag)]
            if previous:
                gate_inputs += [compute_detuning(previous.lag), step - interpolate_integer_curve(previous.log_steps)]
            else:
                gate_inputs += [0 * BINS, 0 * BINS]

            q = np.zeros(320, int)
            for parity, name in enumerate(("even", "odd")):
                if parity:
                    even_magnitude = (compute_logmag(q, 2) - 256 - reduction) >> 1
                    context_inputs += shift_bins(even_magnitude, (-3, -1, 1, 3))
                    context_inputs += [(compute_group_log_sums(q).repeat(16) - reduction) >> 1]
                    gate_inputs += shift_bins(even_magnitude, (-1, 1))
                    predictor_inputs += shift_bins(np.sign(q) * clamp_magnitude(q), (-3, -1, 1, 3))
                u, v = self.apply_network(name, np.transpose(context_inputs)).T
                *gates, correction = self.apply_network(f"{name}_gates", np.transpose(gate_inputs)).T * (BINS < 64)
                means = np.sum(np.multiply(gates, predictor_inputs), axis=0)
                for k in range(parity, self.present_bin_count, 2):
                    if flags[k // 16 + 1]:
                        s = u[k] + 2 * log_scale[k] + comb_term[k] + reduction[k] + correction[k]
                        q[k] = stream.read_integer(s, clip_scalar(((v[k] + 64) >> 7) + 4, 0, 8), means[k])

            group_magnitudes, magnitude = compute_group_log_sums(q) >> 2, compute_logmag(q, 2) - 256 + step
            average = average + ((magnitude - average) >> 2)
            frame.q, frame.group_magnitudes, frame.group_flags = q, group_magnitudes, flags[1:-1]

    def read_high_band(self, stream, frames):
        subband_count = len(self.subband_edges) - 1
        # Rows 0 and 1 stand for the frames before the slice.
        (energies, resolutions), q = np.zeros((2, 66, subband_count), int), np.zeros((66, self.hop), int)
        for t, frame in enumerate(frames, 2):
            change = residual = 0
            for band in range(subband_count):
                e1, d1 = energies[t - 1, band], resolutions[t - 1, band]
                previous_change = 40 if (t, band) == (2, 0) else 1 if t < 4 else abs(e1 - energies[t - 2, band])
                m = max(8 * e1 + 6 * change, 0)
                variation = abs(change) + residual + previous_change
                scale = 24 if band and not m else (90 if band else 160) + 27 * variation
                energies[t, band] = e = clip_scalar(stream.read_integer(compute_log2q8(scale) - 2048, 2, 32 * m), 0, 64)
                change, residual = e - e1, abs(e - ((m + 4) >> 3))
                if e and stream.read_flag(512 if d1 else -1792):
                    d = (d1 + change if d1 else 3) + stream.read_integer(0 if d1 else 512, 0)
                    resolutions[t, band] = d = clip_scalar(d, 1, 40)
                    implied = lower = (13 if d % 2 else 18) << ((d - 1) >> 1)
                    for k in range(*self.subband_edges[band : band + 2]):
                        previous = 16 * clamp_magnitude(q[t - 1, k]) if d1 else lower
                        s = compute_log2q8(1 + (3 * implied + 9 * lower + 4 * previous) // 16) - 896
                        q[t, k] = stream.read_integer(s, 3)
                        lower += (16 * clamp_magnitude(q[t, k]) - lower) >> 2
            frame.energies, frame.resolutions, frame.high_band_q = energies[t], resolutions[t], q[t, 320:]

    # Synthesis

    def synthesize_signal(self, frames, seed):
        """Return the signal of `frames`, from one hop before sample 0."""
        self.run_synthesis_network(frames)
        source = [frame.q * (BINS < 160) * 2 ** np.clip(2 * frame.source_weight, -8, 8) for frame in frames]
        source_windows = reconstruct_windows(source, frames)

        coefficients = np.zeros((len(frames), max(self.hop, 320)))
        for t, frame in enumerate(frames):
            values, noise_residual = self.refine_coefficients(frame)
            excitation = compute_excitation(frame, source_windows[t], seed, t)
            signs = generate_signs(seed, t, 320 + np.arange(coefficients.shape[1]))
            coefficients[t, :320] = apply_noise_filling(frame, values, noise_residual, excitation, signs[:320])
            if self.hop > 320:
                coefficients[t, 320:] = self.synthesize_high_band(frame, excitation, signs[320:])
        return self.apply_post_filter(frames, coefficients[:, : self.hop])

    def run_synthesis_network(self, frames):
        zeros = SimpleNamespace(**{name: 0 * getattr(frames[0], name) for name in ("h", "y", "q", "group_magnitudes")})
        for previous, frame, following in zip([zeros, *frames], frames, [*frames[1:], zeros], strict=False):
            following = zeros if frame.is_packet_end else following
            adjacent = following.h, following.group_magnitudes, previous.group_magnitudes, previous.y
            inputs = np.hstack([frame.h, frame.group_magnitudes, *adjacent, 4 * frame.lag - 512, frame.f >> 2])
            hidden = apply_relu(self.apply_layer("synthesis_in", inputs))
            outputs = self.apply_layer("synthesis_out", np.hstack([hidden, frame.y]))
            frame.knot_values, frame.temporal_gains = outputs[:352].reshape(11, 32), outputs[352:].reshape(2, 9) / 256

            curves = [interpolate_curve(row) / 256 for row in frame.knot_values]
            frame.noise_level, frame.noise_comb_strength, frame.voicing, frame.source_weight = curves[:4]
            frame.magnitude_correction, frame.neighbour_weight_1, frame.neighbour_weight_2 = curves[4:7]
            frame.target_level, frame.narrow_weight, frame.wide_weight, frame.contrast = curves[7:]
            frame.steps = frame.gain * 2 ** (interpolate_curve(frame.log_steps) / 256)
            frame.correction_weight = 2 ** -apply_relu(interpolate_curve(frame.reductions) / 256)
            frame.previous_q = previous.q

    def refine_coefficients(self, frame):
        """Return each bin's refined value and noise residual."""
        inputs = [
            *shift_bins(compute_logmag(frame.q, 1) >> 1, range(-2, 4)),
            *shift_bins(compute_logmag(frame.previous_q, 1) >> 1, range(-1, 3)),
            *shift_bins(compute_comb(frame.lag), (0, 1)),
            interpolate_integer_curve(frame.knot_values[4]),  # the magnitude correction
            interpolate_integer_curve(frame.knot_values[0]),  # the noise level
            POSITION,
        ]
        outputs = self.apply_network("refinement", np.transpose(inputs)[::2]) / 256
        is_refined = frame.group_flags.repeat(16) * (BINS < 160)
        magnitude_residual, noise_residual = (pairs.ravel() * is_refined for pairs in np.hsplit(outputs, 2))

        u = soft_clip(frame.q / 2)
        neighbour_term = frame.neighbour_weight_1 * sum(shift_bins(u, (-1, 1)))
        neighbour_term += frame.neighbour_weight_2 * sum(shift_bins(u, (-2, 2)))
        magnitude_term = soft_clip(magnitude_residual + frame.magnitude_correction) * np.sign(frame.q)
        return frame.q + frame.correction_weight * (magnitude_term + soft_clip(neighbour_term / 2)) / 2, noise_residual

    def synthesize_high_band(self, frame, excitation, signs):
        r, f, v = frame.r / 256, frame.f / 256, 2 * frame.knot_values[2, 30] / 256 + 1
        e, d = (row.repeat(np.diff(self.subband_edges)) for row in (frame.energies, frame.resolutions))
        log_rms = -11.5 - 4 * r - 2.5 * min(f, 6) + e * (1 - min(r, 0.25) + max(-r, 0) / 2)
        rms = (e > 0) * 2 ** np.minimum(log_rms, 16)
        noise = (v * excitation[160 + np.arange(320, self.hop) % 160] + signs) / np.hypot(1, v)
        return frame.gain * rms * np.where(d, 2 ** ((1 - d) / 2) * frame.high_band_q, noise)

    def apply_post_filter(self, frames, mdct):
        """Return the filtered signal, given the `mdct` coefficients of both bands."""
        bin_count, mdst = self.present_bin_count, np.zeros_like(mdct)
        mdst[:, :bin_count] = reconstruct_windows(mdct[:, :bin_count], frames) @ compute_basis(bin_count, np.sin).T
        for frame, c, m in zip(frames, mdct[:, :bin_count], mdst[:, :bin_count], strict=True):
            power = np.pad(c * c + m * m, (0, 320 - bin_count)) / (2 * frame.steps**2) + 1e-6
            own, narrow, wide = (np.log2(compute_moving_average(power, width)) / 2 for width in (1, 5, 25))
            target = 2 * frame.target_level - 2
            error = (frame.narrow_weight + 0.2) * (target - narrow) + (frame.wide_weight + 0.2) * (target - wide)
            error += frame.contrast * (own - narrow)
            g = (frame.correction_weight * soft_clip(error / 2) / np.sqrt(1 + power) / 2)[:bin_count]
            c *= 1 + g
            m *= g
        return invert_transform(mdct) + invert_transform(mdst, np.sin)


def read_low_frequency_layer(stream, q):
    averages = np.zeros(64, int)
    for t in range(len(q)):
        lower = 16
        for k in range(64):
            a = averages[k] if t else lower
            q[t, k] = stream.read_integer(compute_log2q8(2 + (3 * a + lower) // 4) - 1024, 0)
            lower = 16 * int(clamp_magnitude(q[t, k]))
            averages[k] = (2 * a + lower) // 3 if t else lower


def compute_excitation(frame, source_window, seed, t):
    pulses = np.append(0, np.diff(np.abs(source_window)))
    pulses /= np.sqrt(np.mean(pulses**2) + 1e-6)
    noise = np.append(generate_signs(seed, t - 1, BINS), generate_signs(seed, t, BINS)) / 4
    pulse_gain, noise_gain = (
        np.interp(range(640), range(0, 641, 80), 2 ** np.clip(2 * gains, -8, 8)) for gains in frame.temporal_gains
    )
    spectrum = compute_basis(320) @ (pulse_gain * pulses + noise_gain * noise)
    return spectrum / np.sqrt(compute_moving_average(spectrum**2, 25) + 1e-9)


def apply_noise_filling(frame, values, noise_residual, excitation, signs):
    v = 2 * frame.voicing + 1
    noise = (v * excitation + signs) / np.hypot(1, v)
    log_level = 2 * frame.noise_level + frame.noise_comb_strength * compute_comb(frame.lag) / 256 + noise_residual - 2
    level = 0.7 * soft_clip(2 ** np.clip(log_level, -14, 4))
    return frame.steps * (values + (frame.q == 0) * level * noise)


def generate_signs(seed, t, n):
    x = (seed + 8192 * t + n).astype(np.uint32) * np.uint32(0x9E3779B1)
    return 1 - 2.0 * ((x ^ x >> 15) * np.uint32(0x85EBCA6B) >> 31)


def compute_moving_average(x, width):
    return np.convolve(np.pad(x, width // 2, "symmetric"), np.ones(width) / width, "valid")


@cache
def compute_basis(hop, sinusoid=np.cos, bin_count=None):
    """Return the (bins, 2 × `hop`) basis of the MDCT, or that of the MDST if `sinusoid` is the sine."""
    n, k = np.arange(2 * hop) + 0.5, np.arange(bin_count or hop)[:, None] + 0.5
    return np.sqrt(2 / hop) * np.sin(np.pi * n / (2 * hop)) * sinusoid(np.pi * (n + hop / 2) * k / hop)


def invert_transform(coefficients, sinusoid=np.cos, bin_count=None):
    """Return the signal of the first `bin_count` bins of `coefficients`, from one hop before sample 0."""
    basis = compute_basis(coefficients.shape[1], sinusoid, bin_count)
    first_hops, second_hops = np.hsplit(coefficients[:, :bin_count] @ basis, 2)
    return (np.pad(first_hops, ((0, 1), (0, 0))) + np.pad(second_hops, ((1, 0), (0, 0)))).ravel()


def reconstruct_windows(coefficients, frames):
    """Return each frame's two hops of the inverse MDCT, without the next frame's part if that is in another packet."""
    first_hops, second_hops = np.hsplit(np.array(coefficients) @ compute_basis(len(coefficients[0])), 2)
    from_previous, from_next = np.pad(second_hops, ((1, 0), (0, 0)))[:-1], np.pad(first_hops, ((0, 1), (0, 0)))[1:]
    has_next = [[not frame.is_packet_end] for frame in frames]
    return np.hstack([first_hops + from_previous, second_hops + from_next * has_next])
