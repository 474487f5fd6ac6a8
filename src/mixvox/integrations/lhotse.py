"""Lets lhotse read and save .mxv files, and rewrites the manifests of a corpus to refer to its .mxv files.

from mixvox.integrations.lhotse import use_mixvox

use_mixvox()
recording = lhotse.Recording.from_file("talk.mxv")
"""

import multiprocessing
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from lhotse import AudioSource, CutSet, RecordingSet
from lhotse.audio import backend
from lhotse.audio.utils import AudioLoadingError
from lhotse.augmentation import Resample
from lhotse.utils import compute_num_samples

from mixvox.arrays import Array
from mixvox.audio.suffixes import MXV_MAGIC
from mixvox.container.reader import Reader, info
from mixvox.container.settings import ModelSource, load_model
from mixvox.container.writer import encode
from mixvox.errors import MixvoxError, format_error
from mixvox.files.output import open_destination
from mixvox.files.streams import Source, open_seekable

SAVE_QUALITY = 10  # the maximum, because most audio that lhotse saves has already been encoded once
_RECORDING_KEYS = frozenset({"id", "sources", "sampling_rate", "num_samples"})  # identify a serialised `Recording`


class MixvoxBackend(backend.AudioBackend):  # type: ignore[misc]
    """Reads and saves .mxv audio, and delegates other formats to `fallback`, or else to lhotse's default backend.

    lhotse determines the names of the public methods and of their parameters.
    """

    def __init__(self, fallback: backend.AudioBackend | None = None, model: ModelSource | None = None) -> None:
        self.fallback = fallback or backend.get_default_audio_backend()
        self.model = None if model is None else load_model(model)
        self._last_source: Source | None = None  # the most recently read .mxv file

    def read_audio(
        self, path_or_fd: Any, offset: float = 0, duration: float | None = None, force_opus_sampling_rate: Any = None
    ) -> tuple[Array, int]:
        if not _is_mxv(path_or_fd):
            return self.fallback.read_audio(path_or_fd, offset, duration, force_opus_sampling_rate)  # type: ignore[no-any-return]
        self._last_source = path_or_fd
        # A data loader has its own worker processes, so each file is decoded in one thread.
        with _convert_loading_errors(), Reader(path_or_fd, model=self.model, threads=1) as reader:
            sample_rate = reader.sample_rate
            reader.seek(compute_num_samples(offset, sample_rate))
            frame_count = -1 if duration is None else compute_num_samples(duration, sample_rate)
            return reader.read(frame_count, always_2d=True).T, sample_rate

    def info(self, path_or_fd: Any, force_opus_sampling_rate: Any = None) -> Any:
        if not _is_mxv(path_or_fd):
            return self.fallback.info(path_or_fd, force_opus_sampling_rate)
        with _convert_loading_errors():
            file_info = info(path_or_fd)
        return backend.LibsndfileCompatibleAudioInfo(
            file_info.channels, file_info.frames, file_info.sample_rate, file_info.duration
        )

    def supports_info(self) -> bool:
        return True

    def supports_save(self) -> bool:
        return True

    def save_audio(
        self, dest: Any, src: Any, sampling_rate: int, format: str | None = None, encoding: str | None = None
    ) -> None:
        if not (format.lower() == "mxv" if format else _has_mxv_suffix(dest)):
            self.fallback.save_audio(dest, src, sampling_rate, format=format, encoding=encoding)
            return
        samples = np.atleast_2d(np.asarray(src)).T
        data = self._find_encoded_bytes(samples, sampling_rate)
        with open_destination(dest) as stream:
            stream.write(data or encode(samples, sampling_rate, quality=SAVE_QUALITY, threads=1))

    def _find_encoded_bytes(self, samples: Array, sample_rate: int) -> bytes | None:
        """Return the bytes of the most recently read file if it decodes to exactly `samples`, and otherwise None.

        lhotse copies a recording by decoding it and saving the samples. Encoding those again would lose quality.
        """
        if self._last_source is None:
            return None
        with (
            suppress(ValueError, OSError),  # the file may have been closed or removed since it was read
            open_seekable(self._last_source) as stream,
            Reader(stream, model=self.model, threads=1) as reader,
        ):
            has_same_timing = (reader.frames, reader.sample_rate) == (len(samples), sample_rate)
            if has_same_timing and np.array_equal(reader.read(always_2d=True), samples):
                stream.seek(0)
                return stream.read()
        return None


def use_mixvox(worker: int = 0, *, model: ModelSource | None = None) -> None:
    """Make lhotse read and save .mxv files, in this process and in the worker processes that it starts afterwards.

    The current backend continues to handle other formats. `model` is for files whose model is not embedded or bundled.
    `worker` is ignored, and exists so that this function can be the `worker_init_fn` of a DataLoader.
    """
    current = backend.get_current_audio_backend()
    if isinstance(current, MixvoxBackend):
        current, model = current.fallback, model or current.model
    backend.set_current_audio_backend(MixvoxBackend(current, model))
    AudioSource.format = property(_get_source_format)
    # lhotse's `num_jobs` pools take no initializer. multiprocessing pickles this dictionary into every child process.
    multiprocessing.current_process()._config["mixvox_lhotse_backend"] = _BackendInstaller()  # type: ignore[attr-defined]


class _BackendInstaller:
    """Unpickling this installs the `MixvoxBackend` that was current when it was pickled, if there was one."""

    def __reduce__(self) -> tuple[Callable[..., _BackendInstaller], tuple[Any, ...]]:
        current = backend.get_current_audio_backend()
        if not isinstance(current, MixvoxBackend):
            return _BackendInstaller, ()
        try:
            pickle.dumps(fallback := current.fallback)
        except pickle.PicklingError, AttributeError, TypeError:  # this must not prevent a process from starting
            fallback = "default"
        return _install_backend, (fallback, current.model)


def _install_backend(fallback: backend.AudioBackend | str, model: ModelSource | None) -> _BackendInstaller:
    backend.set_current_audio_backend(fallback)
    use_mixvox(model=model)
    return _BackendInstaller()  # which this process passes on to its own child processes


def _get_source_format(source: AudioSource) -> str:
    """Return the name of the format of `source`.

    This replaces `AudioSource.format`, which bypasses the backend and passes in-memory audio to libsndfile.
    """
    if source.type in ("memory", "shar_ptr") and _is_mxv(source._prepare_for_reading(offset=0, duration=None)):
        return "mxv"
    return str(source._get_format())


@contextmanager
def _convert_loading_errors() -> Iterator[None]:
    """Raise errors as `AudioLoadingError`, because lhotse's `fault_tolerant` option skips only its own error types."""
    try:
        yield
    except (MixvoxError, OSError) as error:
        raise AudioLoadingError(format_error(error)) from error


def point_at[Manifest: (RecordingSet, CutSet)](
    manifest: Manifest, originals: str | os.PathLike[str], coded: str | os.PathLike[str]
) -> Manifest:
    """Return a copy of `manifest` that refers to the outputs of `mixvox encode ORIGINALS -o CODED`.

    Each file under `originals` is replaced by its .mxv file under `coded`. Sample rates and durations are unchanged.
    The originals need not exist any more.
    """
    originals_root = Path(originals).resolve()
    sample_rates: dict[str, int | None] = {}  # cached by .mxv path, because many cuts may share a recording

    def rewrite_node(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(rewrite_node, node))
        if not isinstance(node, dict):
            return node
        if node.get("type") == "file" and (relative_path := _find_relative_path(node["source"], originals_root)):
            if (mxv_path := _find_output_path(Path(coded) / relative_path, node["source"])) not in sample_rates:
                sample_rates[mxv_path] = _read_sample_rate(mxv_path)
            return {"type": "file", "channels": node["channels"], "source": mxv_path}
        node = {key: rewrite_node(value) for key, value in node.items()}
        return _add_resampling(node, sample_rates) if node.keys() >= _RECORDING_KEYS else node

    rewritten = type(manifest).from_dicts([rewrite_node(item.to_dict()) for item in manifest])
    if not sample_rates:
        raise MixvoxError(f"the manifest refers to no file under originals={os.fspath(originals)!r}")
    return rewritten


def _read_sample_rate(path: str) -> int | None:
    """Return the sample rate of a .mxv file, or None if it is unreadable. The data loader reports or skips that."""
    try:
        return info(path).sample_rate
    except MixvoxError, OSError:
        return None


def _add_resampling(recording: dict[str, Any], sample_rates: dict[str, int | None]) -> dict[str, Any]:
    """Return `recording`, with an initial `Resample` transform if its .mxv files do not have the expected rate.

    This happens for Opus originals. lhotse reads them at the rate in their header or at a forced rate, whereas mixvox
    encodes them at 48 kHz.
    """
    transforms = recording.get("transforms") or []
    input_rates = (transform["kwargs"].get("source_sampling_rate") for transform in transforms)
    expected_rate = next(filter(None, input_rates), recording["sampling_rate"])
    actual_rates = {sample_rates.get(source["source"], expected_rate) for source in recording["sources"]}
    if None in actual_rates or actual_rates <= {expected_rate}:
        return recording
    if len(actual_rates) > 1:
        raise MixvoxError(
            f"recording {recording['id']} would have sources with different sample rates, "
            f"{sorted(filter(None, actual_rates))} Hz, which lhotse cannot combine"
        )
    return recording | {"transforms": [Resample(actual_rates.pop(), expected_rate).to_dict(), *transforms]}


def _find_relative_path(source: str, root: Path) -> Path | None:
    """Return the path of `source` relative to the resolved directory `root`, or None if it is not under `root`.

    A symbolic link under `root` is encoded under its own name, so only the links that lead to `root` are resolved.
    """
    path = Path(source).absolute()
    return next((path.relative_to(parent) for parent in reversed(path.parents) if parent.resolve() == root), None)


def _find_output_path(mapped_path: Path, original: str) -> str:
    """Return the .mxv file or else the copy of `original`, given its name joined to its directory in the output tree.

    The output of a.wav is a.mxv, or after name collisions a.wav.mxv or a.wav_.mxv; see `corpus.output_names`.
    """
    name = mapped_path.name
    if (path := mapped_path.with_name(f"{name}_.mxv")).is_file() and info(path).source_name == name:
        return str(path)
    for path in (mapped_path.with_name(f"{name}.mxv"), mapped_path.with_suffix(".mxv")):
        if path.is_file():
            return str(path)
    if mapped_path.is_file() and mapped_path.resolve() != Path(original).resolve():
        return str(mapped_path)  # a lossless job copies lossy audio
    raise MixvoxError(f"{path} is missing, so the original {name} has no .mxv file")


def _has_mxv_suffix(file: Any) -> bool:
    return isinstance(file, str | os.PathLike) and os.fspath(file).lower().endswith(".mxv")


def _is_mxv(file: Any) -> bool:
    """Return whether a path has the .mxv suffix, or a stream has the .mxv magic. The stream's position is kept."""
    if isinstance(file, str | os.PathLike):
        return _has_mxv_suffix(file)
    prefix = file.read(len(MXV_MAGIC))
    file.seek(-len(prefix), os.SEEK_CUR)
    return bool(prefix == MXV_MAGIC)
