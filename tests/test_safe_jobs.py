"""Directory jobs neither expose nor lose data, despite links, permissions, concurrent changes and resumed runs."""

import errno
import io
import os
import stat
import struct
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from commands import create_file, list_file_names, run_command
from passthrough_codec import passthrough_codec  # noqa: F401
from recordings import RATE, encode_with_soundfile
from tagged_files import SPEECH_EXCERPT, build_file, build_wav

import mixvox
from mixvox import cli
from mixvox.cores import read_cpu_quota
from mixvox.corpus import resume
from mixvox.files import atomic_file
from mixvox.files.atomic_file import AtomicFile

ACCESS_ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"


@pytest.fixture(autouse=True)
def input_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_file("in/a.wav", build_wav())
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def set_acl(path, attribute, owner, named_user, group, mask):
    """Set a POSIX ACL with these permission bits, and none for others. Each entry is (tag, permissions, user ID)."""
    entries = (1, owner, -1), (2, named_user, 4321), (4, group, -1), (0x10, mask, -1), (0x20, 0, -1)
    try:
        os.setxattr(path, attribute, struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries))
    except AttributeError, OSError:
        pytest.skip("this file system has no POSIX ACLs")


@pytest.mark.parametrize(("link", "target"), [("in/up", ".."), ("in/deep/up", "../.."), ("in/root", "/")])
def test_encode_does_not_follow_link_to_ancestor_directory(link, target):
    create_file(".env", b"TOKEN=1")
    Path("in/deep").mkdir()
    Path(link).symlink_to(target)
    assert "a symbolic link to an ancestor directory" in run_command("encode in -o out")
    assert list_file_names("out") == {"a.mxv"}


def test_encode_converts_directory_once_when_many_links_lead_to_it():
    for depth in range(25):  # this creates 2²⁵ paths to the last directory
        Path(f"store/{depth}").mkdir(parents=True)
        for name in "xy":
            Path(f"store/{depth}/{name}").symlink_to(f"../{depth + 1}")
    create_file("store/25/b.wav", build_wav())
    Path("in/link").symlink_to("../store/0")
    assert run_command("encode in -o out").startswith("2 files done")
    run_command("verify out --against in")
    assert mixvox.info(Path("out/link", *"xy" * 12, "y", "b.mxv")).frames == len(SPEECH_EXCERPT)


@pytest.mark.parametrize(("directory_mode", "expected_mode"), [(0o700, 0o600), (0o750, 0o640), (0o755, 0o644)])
def test_output_mode_is_restricted_by_real_parent_directory_of_input(directory_mode, expected_mode):
    create_file("private/deep/b.wav", build_wav())
    create_file("private/deep/b.txt", b"words")
    Path("private").chmod(directory_mode)
    Path("in/b.wav").symlink_to("../private/deep/b.wav")
    Path("in/deep").symlink_to("../private/deep")
    run_command("encode in -o out")
    run_command("encode private/deep/b.wav -o named.mxv")
    outputs = "out/b.mxv", "out/deep/b.mxv", "out/deep/b.txt", "named.mxv"
    assert {get_mode(path) for path in outputs} == {expected_mode}
    assert get_mode("out/a.mxv") == 0o644


def test_output_takes_acl_of_input_instead_of_default_acl_of_directory():
    create_file("in/b.wav", build_wav())
    Path("in/b.wav").chmod(0o640)
    set_acl("in/a.wav", ACCESS_ACL, owner=6, named_user=4, group=0, mask=4)
    Path("out").mkdir()
    set_acl("out", DEFAULT_ACL, owner=7, named_user=7, group=5, mask=7)
    run_command("encode in -o out")
    assert os.getxattr("out/a.mxv", ACCESS_ACL) == os.getxattr("in/a.wav", ACCESS_ACL)
    assert ACCESS_ACL not in os.listxattr("out/b.mxv") and get_mode("out/b.mxv") == 0o640


def test_output_is_private_when_setting_acl_fails(monkeypatch):
    def fail_setxattr(*arguments):
        raise OSError(errno.ENOTSUP, "not supported")

    set_acl("in/a.wav", ACCESS_ACL, owner=6, named_user=4, group=0, mask=4)
    monkeypatch.setattr(os, "setxattr", fail_setxattr)
    run_command("encode in -o out")
    assert get_mode("out/a.mxv") == 0o600


@pytest.mark.parametrize("has_hard_links", [True, False])
@pytest.mark.parametrize("command_line", ["encode in -o out", "encode in/a.wav -o out/"])
def test_encode_does_not_overwrite_output_created_concurrently(command_line, has_hard_links, monkeypatch):
    def fail_link(*paths):
        raise PermissionError(errno.EPERM, "not permitted")

    def create_output_and_write(*arguments):
        create_file("out/a.mxv", b"concurrent")
        write(*arguments)

    write = mixvox.Writer.write
    monkeypatch.setattr(mixvox.Writer, "write", create_output_and_write)
    if not has_hard_links:
        monkeypatch.setattr(os, "link", fail_link)
    assert "another job" in run_command(command_line, expected_status=1)
    assert list_file_names("out") == {"a.mxv"} and Path("out/a.mxv").read_bytes() == b"concurrent"


@pytest.mark.parametrize("command_line", ["encode in -o out", "encode in/a.wav -o out/", "verify out"])
def test_temporary_file_is_reported_only_when_abandoned(command_line):
    create_file("out/b.mxv", mixvox.encode(SPEECH_EXCERPT, RATE))
    active, abandoned = AtomicFile(Path("out/c.mxv")), AtomicFile(Path("out/d.mxv"))
    abandoned.stream.close()  # which releases its lock, as the death of its process would
    output = run_command(f"{command_line} --quiet")
    assert abandoned.temporary_path.name in output and active.temporary_path.name not in output
    atomic_file.discard_temporary_files()


def test_output_is_complete_when_stream_makes_partial_writes():
    class PartialWriteStream(io.RawIOBase):
        data = b""

        def write(self, data):
            self.data += bytes(data[:1000])
            return min(len(data), 1000)

    mixvox.write(stream := PartialWriteStream(), SPEECH_EXCERPT, RATE)
    with mixvox.Writer(recording := PartialWriteStream(), RATE) as writer:
        writer.write(SPEECH_EXCERPT)
    assert stream.data == recording.data == mixvox.encode(SPEECH_EXCERPT, RATE)


def test_failed_save_keeps_existing_model_file(monkeypatch):
    def fail_sync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    create_file("model", b"old")
    quantizer = mixvox.MixtureQuantizer.load(Path(__file__).parent / "golden/0.1/vectors.safetensors")
    monkeypatch.setattr(os, "fsync", fail_sync)
    with pytest.raises(OSError, match="No space"):
        quantizer.save("model")
    assert Path("model").read_bytes() == b"old" and list_file_names(".") == {"model", "in/a.wav"}


@pytest.mark.parametrize(
    ("initial_options", "resumed_options", "expected"),
    [
        ("-b 8", "-b 20", "made with bitrate=8.0, not bitrate=20.0"),
        ("-b 8", "", "made with bitrate=8.0, not the defaults"),
        ("", "--option order=forward", "not order=forward"),
        ("", "--block-seconds 2", "block_seconds=10, not block_seconds=2"),
        ("", "--no-tags", "has the tags title"),
        ("--no-tags", "", "lacks the tags title"),
        ("--tag speaker=Ada", "", "has the tags speaker"),
        ("--tag title=one", "--tag title=two", "its tags title differ"),
    ],
)
def test_resumed_encode_reports_setting_that_differs(initial_options, resumed_options, expected):
    create_file("in/a.wav", build_file("before.wav"))
    run_command(f"encode in -o out {initial_options}")
    assert "1 already there" in run_command(f"encode in -o out {initial_options}")
    assert expected in run_command(f"encode in -o out {resumed_options}", expected_status=1)


@pytest.mark.parametrize(
    ("initial_options", "resumed_options", "expected"),
    [
        ("", "--bits 24", "holds s16 in wav, not s24"),
        ("--format ulaw", "--format alaw", "holds ulaw in wav, not alaw"),
        ("", "--rate 8000", "sample rate"),
        ("", "--no-tags", "has the tags title"),
        ("--no-tags", "", "lacks the tags title"),
        ("", "--start 0.5", "differs"),
    ],
)
def test_resumed_decode_reports_setting_that_differs(initial_options, resumed_options, expected):
    run_command("encode in -o out --tag title=Ada")
    run_command(f"decode out -o back {initial_options}")
    assert "1 already there" in run_command(f"decode out -o back {initial_options}")
    assert expected in run_command(f"decode out -o back {resumed_options}", expected_status=1)


@pytest.mark.parametrize("archive", ["in/coded", "in", "link"])
def test_verify_fails_when_archive_is_inside_originals(archive):
    Path("link").symlink_to("in/coded")
    run_command("encode in -o in" if archive == "in" else "encode in -o in/coded")
    assert "is inside in" in run_command(f"verify {archive} --against in", expected_status=1)


def test_verify_fails_when_output_is_link_into_originals():
    run_command("encode in -o in")
    Path("out").mkdir()
    Path("out/a.mxv").symlink_to("../in/a.mxv")
    assert "among the originals" in run_command("verify out --against in", expected_status=1)


def rewrite_keeping_size_and_time():
    status = Path("in/a.wav").stat()
    create_file("in/a.wav", build_wav(samples=SPEECH_EXCERPT[::-1]))
    os.utime("in/a.wav", ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("modify_originals", "expected_path"),
    [
        (lambda: create_file("in/a.wav", build_wav() + bytes(99)), "in/a.wav"),
        (rewrite_keeping_size_and_time, "in/a.wav"),
        (lambda: create_file("in/new/b.wav", build_wav()), "in/new/b.wav"),
    ],
)
def test_verify_fails_when_original_changes_after_its_comparison(modify_originals, expected_path, monkeypatch):
    run_command("encode in -o out")
    measure_distortion = resume.measure_distortion

    def measure_and_modify(*arguments):
        distortion = measure_distortion(*arguments)
        modify_originals()
        return distortion

    monkeypatch.setattr(resume, "measure_distortion", measure_and_modify)
    output = run_command("verify out --against in", expected_status=1)
    assert f"{expected_path}: this file or another in its directory was added" in output


def test_output_names_are_unique_when_case_and_normalization_are_ignored():
    for name in ("A.wav", "caf\u00e9.wav", "cafe\u0301.wav", "CAFE\u0301.flac"):
        create_file(f"in/{name}", encode_with_soundfile("FLAC", samples=np.zeros(99)))
    run_command("encode in -o out")
    assert len({unicodedata.normalize("NFC", name).lower() for name in list_file_names("out")}) == 5


def test_expand_wildcards_treats_brackets_as_literal_characters():
    for name in ("call 1.wav", "call [1].wav"):
        create_file(name, b"")
    arguments = ["call [1].wav", "call [1].*", "call*.wav", "none*", "out/"]
    assert cli.expand_wildcards(arguments) == ["call [1].wav"] * 2 + ["call 1.wav", "call [1].wav", "none*", "out/"]


@pytest.mark.parametrize(
    ("cgroup_line", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/pod/job", {"pod/cpu.max": "200000 100000", "pod/job/cpu.max": "max 100000"}, 2),
        (
            "4:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, np.inf),
    ],
)
def test_read_cpu_quota_parses_both_cgroup_versions(cgroup_line, files, expected, tmp_path):
    create_file("proc/self/cgroup", cgroup_line.encode())
    for name, text in files.items():
        create_file(f"sys/fs/cgroup/{name}", f"{text}\n".encode())
    assert read_cpu_quota(tmp_path) == expected
