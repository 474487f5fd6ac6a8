"""Checks one .mxv file for corruption. This does not require the original; `verification` compares with that."""

from mixvox.audio.source_info import SourceInfo
from mixvox.container.decoder import Decoder, format_corruption, open_decoder
from mixvox.container.file_info import Info
from mixvox.container.settings import ModelSource
from mixvox.corpus.classification import File
from mixvox.corpus.task import Outcome, ProgressCallback, ignore_progress
from mixvox.errors import DamagedError
from mixvox.files.streams import get_file_name


def verify_file(
    source: File,
    report_progress: ProgressCallback = ignore_progress,
    *,
    quick: bool,
    model: ModelSource | None,
    threads: int,
) -> Outcome:
    """Decode every block of `source`, and raise a `DamagedError` that lists all corruption, if there is any.

    If `quick`, check only the CRCs, and that the file's model is available.
    """
    with open_decoder(source, model, salvage=True, threads=threads) as decoder:
        info = decoder.info
        decoder.read_metadata()  # checks its CRC
        if quick:
            decoder.find_model()
            decoder.check_block_crcs()
        else:
            decoded_frames = 0
            for chunk in decoder.decode_native_chunks(range(info.frames)):
                decoded_frames += len(chunk)
                report_progress(decoded_frames / info.sample_rate, info.duration)
        _check_no_corruption(decoder)
        return Outcome(coded={get_file_name(source): info})


def read_intact_info(file: File) -> tuple[Info, SourceInfo | None]:
    """Return the descriptions of a .mxv file and of its source, after checking all its CRCs. No model is required."""
    with open_decoder(file, salvage=True) as decoder:
        check_integrity(decoder)
        return decoder.info, decoder.source


def check_integrity(decoder: Decoder) -> None:
    """Raise `DamagedError` unless the CRCs of the metadata and of all blocks are valid. No block is decoded."""
    decoder.read_metadata()  # checks its CRC
    decoder.check_block_crcs()
    _check_no_corruption(decoder)


def _check_no_corruption(decoder: Decoder) -> None:
    if corruption := decoder.list_corruption():
        raise DamagedError(format_corruption(corruption))
