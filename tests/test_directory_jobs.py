"""Directory jobs: naming, tracks, resuming and permissions. They run in this process, with a lossless test codec."""

import errno
import hashlib
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner
from commands import create_file, list_file_names, run_command
from passthrough_codec import passthrough_codec  # noqa: F401
from recordings import RANDOM_BYTES, RATE, SPEECH, encode_with_ffmpeg, encode_with_soundfile

import mixvox
from mixvox import cli
from mixvox.audio.raw_formats import RawFormat
from mixvox.audio.suffixes import AUDIO_SUFFIXES
from mixvox.corpus import batch, directory_jobs
from mixvox.corpus.output_names import assign_output_stems
from mixvox.corpus.resume import compute_fingerprint
from mixvox.corpus.task import Task
from mixvox.files import atomic_file
from mixvox.files.permissions import Permissions

FIRST_CLIP, SECOND_CLIP = SPEECH[8000:24000], SPEECH[24000:40000]


@pytest.fixture(autouse=True)
def input_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_file("in/a.wav", encode_with_soundfile("WAV", samples=FIRST_CLIP))


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_encode_continues_after_invalid_file_and_resumes():
    create_file("in/a.flac", encode_with_soundfile("FLAC", samples=SECOND_CLIP))
    create_file("in/deep/b.WAV", encode_with_soundfile("WAV"))
    create_file("in/bad.wav", b"text")
    error, summary = run_command("encode in -o out", expected_status=1).splitlines()
    assert "bad.wav: not audio" in error
    assert summary.startswith("3 files done") and summary.endswith("; 1 failed")
    Path("in/bad.wav").unlink()
    Path("out/deep/b.mxv").unlink()
    summary = run_command("encode in -o out")
    assert summary.startswith("1 file done") and summary.endswith("; 2 already there\n")
    run_command("decode out -o back")
    for name, samples in {"a.wav.wav": FIRST_CLIP, "a.flac.wav": SECOND_CLIP, "deep/b.wav": SPEECH}.items():
        np.testing.assert_array_equal(soundfile.read(f"back/{name}")[0], samples)
    assert run_command("decode out -o back") == "0 files done; 3 already there\n"


def test_encode_classifies_by_contents_and_reports_excluded_files_when_quiet():
    audio_files = {
        "b.wv1": encode_with_soundfile("NIST"),
        "c": encode_with_soundfile("FLAC"),
        "d.ts": encode_with_ffmpeg("mpegts", "aac"),
        ".e.wav": encode_with_soundfile("WAV"),
        ".hidden/g.ulaw": RANDOM_BYTES,
        "h.mxv": mixvox.encode(FIRST_CLIP, RATE),
    }
    other_files = {
        "a.txt": b"words",
        "b.txt": b"words",
        "._a.wav": b"\0\5\26\7" + RANDOM_BYTES,
        "f.sln": b"Visual Studio\r\n" * 9,
    }
    for name, data in (audio_files | other_files).items():
        create_file(f"in/{name}", data)
    assert "4 left out (.txt, .wav, .sln)" in run_command("encode in -o out --quiet --only-audio")
    assert list_file_names("out") == {f"{stem}.mxv" for stem in ("a", "b", "c", "d", ".e", ".hidden/g", "h")}
    assert "7 already there" in run_command("encode in -o out")
    run_command("decode out -o back")
    assert list_file_names("back") == {name.replace(".mxv", ".wav") for name in list_file_names("out")}
    assert run_command("verify out").startswith("7 files done")


@pytest.mark.parametrize(
    ("name", "data"),
    [("b.pcm", RANDOM_BYTES), ("b.vox", RANDOM_BYTES), ("b.bin", encode_with_soundfile("WAV", "NMS_ADPCM_16"))],
)
def test_encode_fails_for_unreadable_audio_with_any_suffix(name, data):
    create_file(f"in/{name}", data)
    assert f"in/{name}: " in run_command("encode in -o out", expected_status=1)


def test_raw_options_apply_only_to_files_with_raw_suffix():
    create_file("in/b.pcm", encode_with_soundfile("RAW", "PCM_16", endian="LITTLE"))
    create_file("in/c.bin", RANDOM_BYTES)
    assert "1 other file" in run_command("encode in -o out --raw-coding s16le --raw-rate 16000")
    np.testing.assert_array_equal(mixvox.read("out/b.mxv")[0], SPEECH)
    assert "b.mxv exists" in run_command("encode in -o out --raw-coding s16le --raw-rate 8000", expected_status=1)


def replace_keeping_size_and_time(path, data):
    status = path.stat()
    assert path.write_bytes(data) == status.st_size
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def corrupt_output_payload():
    path = Path("out/a.mxv")
    path.write_bytes(path.read_bytes().replace(FIRST_CLIP[99:109].tobytes(), bytes(40)))


@pytest.mark.parametrize("has_fingerprint", [True, False])
@pytest.mark.parametrize(
    "modify_file",
    [
        lambda: replace_keeping_size_and_time(Path("in/a.wav"), encode_with_soundfile("WAV", samples=SECOND_CLIP)),
        lambda: create_file("in/a.wav", encode_with_soundfile("WAV", samples=SPEECH[8000:24001])),
        lambda: create_file("out/a.mxv", b""),
        lambda: create_file("out/a.mxv", Path("out/a.mxv").read_bytes()[:-1]),
        corrupt_output_payload,
    ],
)
def test_resumed_encode_fails_when_input_changed_or_output_is_corrupt(modify_file, has_fingerprint):
    run_command("encode in -o out" if has_fingerprint else "encode in/a.wav -o out/")
    assert bool(mixvox.info("out/a.mxv").fingerprint) == has_fingerprint
    assert "1 already there" in run_command("encode in -o out")
    modify_file()
    expected_bytes = Path("out/a.mxv").read_bytes()
    assert "in/a.wav: out/a.mxv exists, but" in run_command("encode in -o out --quiet", expected_status=1)
    assert Path("out/a.mxv").read_bytes() == expected_bytes
    run_command("encode in -o out --force")
    np.testing.assert_array_equal(mixvox.read("out/a.mxv")[0], soundfile.read("in/a.wav")[0])


@pytest.mark.parametrize(
    ("raw_format", "hashed_parameters"),
    [(None, b"[1, 2]"), (RawFormat("s16le", 16000, None), b"[1, 2, 's16le', 16000, None]")],
)
def test_fingerprint_hashes_same_bytes_as_in_earlier_releases(raw_format, hashed_parameters):
    file_digest = bytes(range(32))
    expected = hashlib.sha256(file_digest + hashed_parameters).hexdigest()[:16]
    assert compute_fingerprint(file_digest, 1, 2, raw_format) == expected


def test_resumed_encode_skips_untagged_input_without_parsing_it(monkeypatch):
    run_command("encode in -o out")
    monkeypatch.setattr(directory_jobs, "classify_file", lambda *_: pytest.fail("the input was parsed"))
    assert "1 already there" in run_command("encode in -o out")


@pytest.mark.parametrize(
    "data",
    [b"", encode_with_soundfile("WAV", samples=SECOND_CLIP), encode_with_soundfile("WAV", samples=FIRST_CLIP)[:-2]],
    ids=len,
)
def test_resumed_decode_fails_when_existing_output_has_other_audio(data):
    run_command("encode in -o out")
    create_file("back/a.wav", data)
    assert "out/a.mxv: back/a.wav exists, but" in run_command("decode out -o back", expected_status=1)


def test_encode_fails_when_input_grows_while_being_read(monkeypatch):
    monkeypatch.setattr(mixvox.Writer, "write", lambda *_: create_file("in/a.wav", encode_with_soundfile("WAV")))
    assert "changed while it was read" in run_command("encode in -o out", expected_status=1)
    assert not list_file_names("out")


def test_encode_writes_each_track_under_unused_name():
    create_file("in/b.mkv", encode_with_ffmpeg("matroska", "flac", FIRST_CLIP, SECOND_CLIP))
    run_command("encode in/b.mkv -o one/")
    run_command("encode in/b.mkv -o two/ --track 2")
    assert (list_file_names("one"), list_file_names("two")) == ({"b.mxv", "b.track2.mxv"}, {"b.track2.mxv"})
    assert "select one with --track" in run_command("encode in/b.mkv -o -", expected_status=1)
    assert "b.track2.mxv exists" in run_command("encode in/b.mkv -o two/", expected_status=1)
    create_file("in/b.track2.wav", encode_with_soundfile("WAV"))
    run_command("encode in -o out")
    Path("out/b.track2_.mxv").unlink()
    assert run_command("encode in -o out").startswith("1 file done")
    expected = {"out/b": FIRST_CLIP, "out/b.track2_": SECOND_CLIP, "out/b.track2": SPEECH, "two/b.track2": SECOND_CLIP}
    for name, samples in expected.items():
        np.testing.assert_array_equal(mixvox.read(f"{name}.mxv")[0], samples)


def test_encode_to_file_or_pipe_restarts_when_sample_rate_increases():
    narrowband_wav = encode_with_soundfile("WAV", samples=np.tile(SPEECH, 9), rate=8000)
    create_file("in/a.wav", narrowband_wav + encode_with_soundfile("WAV"))
    run_command("encode in/a.wav -o out/")
    piped = CliRunner().invoke(cli.mixvox, "encode in/a.wav -o - -j1").stdout_bytes
    assert piped == Path("out/a.mxv").read_bytes()
    np.testing.assert_array_equal(mixvox.decode(piped)[0][18 * len(SPEECH) :], SPEECH)
    assert "1 already there" in run_command("encode in -o out")


def test_channel_layout_survives_encode_and_decode():
    create_file("in/b.wav", encode_with_ffmpeg("wav", "pcm_s16le", np.stack([FIRST_CLIP] * 3, axis=1), layout="2.1"))
    run_command("encode in -o out")
    run_command("decode out -o back --format flac")
    run_command("encode back -o again")
    assert mixvox.info("again/b.mxv").channel_layout == "2.1"


def test_assign_output_stems_gives_unique_stems_when_names_collide():
    files = ["a.wav", "A.flac", "a.wav.mp3", "b.c.wav", "c.wav", "c", "c_", "d.wv1", "d.wv2", "e.ts", "e.txt"]
    output_names = assign_output_stems(files, AUDIO_SUFFIXES, ".mxv", lambda name: name != "e.txt")
    expected = {name: name for name in files} | {"b.c.wav": "b.c", "c.wav": "c", "c": "c__", "e.ts": "e"}
    assert {output.input_name: output.stem for output in output_names} == expected


def test_output_is_created_private_and_then_takes_permissions_of_input(monkeypatch):
    create_file("in/private/b.wav", encode_with_soundfile("WAV"))
    modes = {"a": 0o640, "private/b": 0o600}
    for stem, mode in modes.items():
        Path(f"in/{stem}.wav").chmod(mode)
    Path("in/private").chmod(0o700)
    initial_modes, apply_permissions = [], Permissions.apply_to_path

    def record_mode_and_apply(permissions, path):
        initial_modes.append(get_mode(path))
        apply_permissions(permissions, path)

    monkeypatch.setattr(Permissions, "apply_to_path", record_mode_and_apply)
    run_command("encode in -o out")
    run_command("decode out -o back")
    assert initial_modes == [0o600] * 4
    for directory, suffix in (("out", "mxv"), ("back", "wav")):
        assert {stem: get_mode(f"{directory}/{stem}.{suffix}") for stem in modes} == modes
        assert get_mode(f"{directory}/private") == 0o700
    mixvox.write("out/private/b.mxv", FIRST_CLIP, RATE)
    assert get_mode("out/private/b.mxv") == 0o600


@pytest.mark.parametrize("command_line", ["encode in -o out", "encode in/a.wav -o out/"])
def test_output_is_synced_before_it_is_renamed(command_line, monkeypatch):
    def fail_fsync_of_files(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            assert not Path("out/a.mxv").exists() and os.fstat(descriptor).st_size > FIRST_CLIP.nbytes
            raise OSError(errno.EIO, "the disk failed")

    monkeypatch.setattr(os, "fsync", fail_fsync_of_files)
    assert "out/a.mxv: the disk failed" in run_command(command_line, expected_status=1)
    assert not list_file_names("out")


def test_encode_reports_entries_that_are_not_regular_files_and_continues(monkeypatch):
    for name, target in {"self.wav": "self.wav", "gone.wav": "nowhere", "gone": "nowhere", "up": "."}.items():
        Path("in", name).symlink_to(target)
    os.mkfifo("in/pipe.wav")
    os.mkfifo("in/pipe")
    create_file("in/locked/b.wav", encode_with_soundfile("WAV"))
    create_file("in/open/b.wav", encode_with_soundfile("WAV"))
    scandir = os.scandir

    def scandir_unless_locked(path):  # the superuser would ignore real permissions
        if str(path).endswith("locked"):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scandir_unless_locked)
    *lines, summary = run_command("encode in -o out --force --quiet", expected_status=1).splitlines()
    is_warning_by_name = {line.split("in/")[1].split(":")[0]: "warning" in line for line in lines}
    expected_errors = dict.fromkeys(["self.wav", "gone.wav", "pipe.wav", "locked"], False)
    expected_warnings = dict.fromkeys(["gone", "up", "pipe"], True)
    assert is_warning_by_name == expected_errors | expected_warnings
    assert summary.endswith("4 failed") and list_file_names("out") == {"a.mxv", "open/b.mxv"}


@pytest.mark.parametrize("target", ["a.mxv", "../in/a.wav"])
def test_force_replaces_link_at_output_path_instead_of_its_target(target):
    Path("out").mkdir()
    Path("out/a.mxv").symlink_to(target)
    run_command("encode in -o out", expected_status=1)
    run_command("encode in -o out --force")
    np.testing.assert_array_equal(mixvox.read("out/a.mxv")[0], soundfile.read("in/a.wav")[0])


def test_encode_converts_audio_inside_output_directory():
    create_file("in/coded/b.wav", encode_with_soundfile("WAV"))
    run_command("encode in -o in/coded")
    assert list_file_names("in/coded") == {"a.mxv", "b.wav", "coded/b.mxv"}


def test_decode_does_not_overwrite_model_file():
    run_command("encode in -o in")
    assert "in/a.wav is the model" in run_command("decode in -o in --model in/a.wav --force", expected_status=1)


@pytest.mark.parametrize("output", ["in", "in/coded"])
def test_encode_ignores_own_outputs_inside_input_directory(output):
    run_command(f"encode in -o {output}")
    assert run_command(f"encode in -o {output}") == "0 files done; 1 already there\n"
    shutil.rmtree("in")
    create_file("in/notes.txt", b"words")
    assert "no audio files" in run_command("encode in -o out", expected_status=1)


def test_run_locally_limits_worker_count_on_windows(monkeypatch):
    def raise_worker_count(worker_count, **_):
        raise LookupError(worker_count)

    monkeypatch.setattr(batch, "ProcessPoolExecutor", raise_worker_count)
    monkeypatch.setattr(batch.sys, "platform", "win32")
    tasks = [Task(Path())] * 200
    with pytest.raises(LookupError, match="61"):
        list(batch.run_locally(lambda task, threads: 0, tasks, len(tasks), core_count=128, start_worker=print))


def test_temporary_file_is_closed_before_it_is_removed(monkeypatch):
    file, unlink = atomic_file.AtomicFile(Path("in/b.mxv")), Path.unlink
    monkeypatch.setattr(Path, "unlink", lambda path: file.stream.closed and unlink(path))  # as on Windows
    atomic_file.discard_temporary_files()
    assert list_file_names("in") == {"a.wav"}
