"""Channel layouts, which assign each channel a loudspeaker position. Layouts and positions have FFmpeg's names."""

from contextlib import suppress

import av

# The bit order of WAV's channel mask, which is the only channel order that WAV and FLAC can store.
_WAV_POSITIONS = "FL FR FC LFE BL BR FLC FRC BC SL SR TC TFL TFC TFR TBL TBC TBR".split()  # noqa: SIM905
# The layout of a file that specifies none, by channel count, from FLAC's specification and WAV's convention.
# FFmpeg's own default for three channels is 2.1, whose third channel a downmix discards.
_DEFAULT_LAYOUTS = {1: "mono", 2: "stereo", 3: "3.0", 4: "quad", 5: "5.0", 6: "5.1", 7: "6.1", 8: "7.1"}


def get_channel_positions(layout: av.AudioLayout) -> list[str] | None:
    """Return each channel's position, or None unless all channels have distinct positions that WAV can store."""
    positions = [channel.name for channel in layout.channels]
    return positions if len(set(positions) & set(_WAV_POSITIONS)) == layout.nb_channels else None


def get_layout_name(layout: av.AudioLayout) -> str | None:
    """Return the name of `layout` with its positions in WAV's order, or None for mono, stereo and unknown positions."""
    positions = get_channel_positions(layout) if layout.nb_channels > 1 else None
    name = av.AudioLayout("+".join(sorted(positions, key=_WAV_POSITIONS.index))).name if positions else None
    return None if name == "stereo" else name


def resolve_layout(channels: int, layout_name: str | None) -> av.AudioLayout:
    """Return the layout `layout_name` if it gives positions to exactly `channels` channels, or else the default one."""
    if layout_name:
        with suppress(ValueError):
            layout = av.AudioLayout(layout_name)
            if layout.nb_channels == channels and get_channel_positions(layout):
                return layout
    return av.AudioLayout(_DEFAULT_LAYOUTS.get(channels, f"{channels} channels"))


def compute_channel_mask(channels: int, layout_name: str | None) -> int:
    """Return WAV's channel mask. It is 0 for more than two channels with no `layout_name`."""
    positions = get_channel_positions(resolve_layout(channels, layout_name)) if layout_name or channels <= 2 else None
    return sum(1 << _WAV_POSITIONS.index(position) for position in positions or ())


def compute_channel_map(source: av.AudioLayout, target: av.AudioLayout) -> list[int | None]:
    """Return, for each channel of `target`, the index of the `source` channel that feeds it, or None for silence.

    `target` has at least as many channels as `source`, and no source channel is dropped. Mono feeds the centre channel,
    or all channels if there is no centre. Channels are matched by position where possible, and otherwise by index.
    """
    source_positions, target_positions = get_channel_positions(source), get_channel_positions(target)
    if source.nb_channels == 1:
        if not (target_positions and "FC" in target_positions):
            return [0] * target.nb_channels
        source_positions = ["FC"]
    if source_positions and target_positions and set(source_positions) <= set(target_positions):
        source_indices = {position: index for index, position in enumerate(source_positions)}
        return [source_indices.get(position) for position in target_positions]
    return [index if index < source.nb_channels else None for index in range(target.nb_channels)]
