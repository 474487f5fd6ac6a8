"""The recipes in docs/datasets.md, as scripts and on difficult inputs."""

import csv
import io
import json
import multiprocessing
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
import soundfile
from commands import run_command
from recordings import RATE, SPEECH, encode_with_soundfile

import mixvox

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/datasets.md").read_text("utf-8")
RECIPES = re.findall(r"^```py\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
# For each recipe, the package that it needs and a text that identifies it.
MARKERS = {
    "torch": "class Crops",
    "webdataset": "import webdataset",
    "lhotse": "import lhotse",
    "datasets": "import datasets",
    "pyarrow": "import pyarrow",
}
START_METHODS = [name for name in ("spawn", "forkserver") if name in multiprocessing.get_all_start_methods()]
CLIP_FRAMES = 8000


@pytest.fixture(autouse=True)
def isolated_directories(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path_factory.getbasetemp() / "huggingface"))  # read once, on import
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def get_recipe(package):
    pytest.importorskip(package)
    (recipe,) = (recipe for recipe in RECIPES if MARKERS[package] in recipe)
    if "import torch" in recipe:
        pytest.importorskip("torch")
    return recipe


def run_recipe(package, module_name="recipe"):
    """Return the recipe's globals. Its main block runs only if `module_name` is "__main__"."""
    exec(get_recipe(package), namespace := {"__name__": module_name})
    return namespace


def get_clip(index):
    return SPEECH[4000 + 2000 * index :][:CLIP_FRAMES]


def write_originals(names):
    """Write a different clip to each of `names` under originals/."""
    for index, name in enumerate(names):
        (path := Path("originals", name)).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, get_clip(index), RATE)


def assert_same_audio(actual, expected):
    assert actual.shape == expected.shape
    assert np.sum((actual - expected) ** 2) < 0.25 * np.sum(expected**2)  # unrelated audio gives at least 1


@pytest.mark.parametrize("start_method", START_METHODS)
@pytest.mark.parametrize("package", ["torch", "webdataset", "lhotse", "datasets"])
def test_loader_recipe_runs_as_script(package, start_method):
    preamble = f"import multiprocessing; multiprocessing.set_start_method({start_method!r}, force=True)\n"
    Path("recipe.py").write_text(preamble + get_recipe(package), "utf-8")
    shutil.copytree(ROOT / "examples", "examples")
    run_command(re.search(r"^```sh\nmixvox (.*)", PAGE, re.MULTILINE)[1])
    subprocess.run([sys.executable, "recipe.py"], check=True)


def test_webdataset_recipe_pairs_each_sample_with_its_own_transcript():
    recipe = run_recipe("webdataset")
    # The original's name, the sample's name, and its transcript's name.
    cases = [
        ("a.wav", "a.wav", "a.wav.txt"),
        ("a.flac", "a.flac", "a.flac.txt"),
        ("b.wav", "b.wav", "b.txt"),
        ("b.flac", "b.flac", "b.txt"),
        ("c.wav", "c", "c.txt"),
        ("c.1.wav", "c.1", "c.1.txt"),
        ("c.2.wav", "c.2", None),
        ("c.track2.wav", "c.track2", None),
        ("c%2E1.wav", "c%2E1", None),
        ("c.mp3.wav", "c.mp3", None),
        (".hidden.wav", ".hidden", ".hidden.txt"),
        ("__v1.0__/c.wav", "__v1.0__/c", "__v1.0__/c.txt"),
        ("__meta__/é c.wav", "__meta__/é c", None),
    ]
    write_originals(original for original, _, _ in cases)
    for transcript in filter(None, (transcript for _, _, transcript in cases)):
        Path("originals", transcript).write_text(transcript, "utf-8")
    run_command("encode originals -o corpus --quality 7")
    recipe["write_shard"](Path("corpus"), "shard.tar")
    samples = list(recipe["open_shards"]("shard.tar"))
    assert len(samples) == len(cases)
    samples = {unquote(sample["__key__"]): sample for sample in samples}
    for index, (_, name, transcript) in enumerate(cases):
        assert samples[name].get("txt") == transcript
        assert_same_audio(samples[name]["mxv"][0], get_clip(index))


def write_metadata(rows):
    with Path("originals/metadata.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([("file_name", "id", "text"), *rows])


@pytest.mark.parametrize(
    "texts",
    [
        ["007", "1.50", "1e3", "0"],
        ["None", "NA", "nan", ""],
        ['"quoted", he said', " two\r\nlines ", "été", "long " * 30_000],
    ],
    ids=["numbers", "nulls", "punctuation"],
)
def test_hugging_face_recipe_keeps_text_and_finds_each_file(texts):
    recipe = run_recipe("datasets")
    write_originals(names := ["a.wav", "a.flac", "a.1.wav", "directory/a.wav"])
    write_metadata(zip(names, ids := ["000", "001", "01", "1"], texts, strict=True))
    run_command("encode originals -o corpus --quality 7")
    recipe["save_dataset"](Path("corpus"), Path("dataset"))
    dataset = recipe["datasets"].load_from_disk("dataset").with_transform(recipe["decode_batch"])
    assert (list(dataset["id"]), list(dataset["text"])) == (ids, texts)
    for index, row in enumerate(dataset):
        assert_same_audio(row["audio"]["array"], get_clip(index))


def measure_size(row):
    return {"size": len(row["audio"]["bytes"])}


def test_hugging_face_recipe_uses_no_cached_audio_after_new_encode():
    recipe = run_recipe("datasets")
    write_originals(["a.wav"])
    write_metadata([("a.wav", "0", "text")])
    for quality in (2, 8):
        run_command(f"encode originals -o corpus --force --quality {quality}")
        recipe["save_dataset"](Path("corpus"), Path("dataset"))
        dataset, expected = recipe["datasets"].load_from_disk("dataset"), Path("corpus/a.mxv").read_bytes()
        assert dataset[0]["audio"]["bytes"] == expected
        assert dataset.map(measure_size)[0]["size"] == len(expected)


def create_audio_files():
    """Return the name, the bytes and the samples of each file."""
    stereo = np.stack([get_clip(1), get_clip(2)], axis=1)
    return [
        ("a.wav", encode_with_soundfile("WAV", samples=get_clip(0)), get_clip(0)),
        ("a.flac", encode_with_soundfile("FLAC", "PCM_24", stereo), stereo),
        ("b.MP3", encode_with_soundfile("MP3", samples=get_clip(3)), get_clip(3)),
        ("é" * 120 + ".wav", encode_with_soundfile("WAV", "FLOAT", get_clip(4)), get_clip(4)),
    ]


def write_parquet(cells, **options):
    import pyarrow as pa
    import pyarrow.parquet as pq

    audio = pa.array(cells, pa.struct({"bytes": pa.binary(), "path": pa.string()}))
    columns = {
        "id": [f"{index:03}" for index in range(len(cells))],
        "audio": audio,
        "image": audio,
        "time": pa.array(range(len(cells)), pa.timestamp("ns")),
    }
    metadata = {"huggingface": json.dumps({"info": {"features": {"audio": {"_type": "Audio"}}}})}
    Path("archives/data").mkdir(parents=True)
    pq.write_table(table := pa.table(columns, metadata=metadata), "archives/data/train.parquet", **options)
    return table


def test_parquet_recipe_converts_audio_and_keeps_other_columns():
    pq = pytest.importorskip("pyarrow.parquet")
    files, empty_cells = create_audio_files(), [None, {"bytes": None, "path": "elsewhere.wav"}] * 15
    original = write_parquet([*empty_cells, *({"bytes": data, "path": name} for name, data, _ in files)])
    run_recipe("pyarrow", "__main__")
    converted = pq.read_table("archives-mxv/data/train.parquet")
    assert converted.schema.equals(original.schema, check_metadata=True)
    assert converted.drop_columns("audio") == original.drop_columns("audio")
    cells = converted["audio"].to_pylist()
    assert cells[: len(empty_cells)] == empty_cells
    for cell, (name, _, expected) in zip(cells[len(empty_cells) :], files, strict=True):
        assert cell["path"] == f"{name}.mxv"
        assert_same_audio(mixvox.decode(cell["bytes"])[0], expected)


def test_converted_parquet_file_loads_as_hugging_face_dataset():
    recipe = run_recipe("datasets")
    write_parquet([{"bytes": encode_with_soundfile("FLAC", samples=get_clip(0)), "path": None}])
    run_recipe("pyarrow", "__main__")
    exec(RECIPES[-1], recipe)
    assert_same_audio(recipe["dataset"][0]["audio"]["array"], get_clip(0))


def test_parquet_recipe_does_not_load_whole_row_group():
    recipe, cell_bytes, row_count = run_recipe("pyarrow"), 20_000, 1024
    generator, allocated_bytes = np.random.default_rng(0), []
    cells = [{"bytes": generator.bytes(cell_bytes), "path": None} for _ in range(row_count)]
    write_parquet(cells, write_batch_size=8)
    recipe["encode_audio"] = lambda data, name: allocated_bytes.append(recipe["pa"].total_allocated_bytes()) or b""
    baseline = recipe["pa"].total_allocated_bytes()
    recipe["convert_parquet"]("archives/data/train.parquet", "converted.parquet")
    assert max(allocated_bytes) - baseline < cell_bytes * row_count  # half of the row group, with its two columns


def write_tar(members):
    """Write archives/shard.tar. Each member is (name, bytes), or (name, (tar type, link target))."""
    Path("archives").mkdir()
    with tarfile.open("archives/shard.tar", "w") as archive:
        for index, (name, contents) in enumerate(members):
            member = tarfile.TarInfo(name)
            member.mtime, member.mode, member.uname = 1000.5 + index, 0o640, "ada"
            if isinstance(contents, bytes):
                member.size = len(contents)
                archive.addfile(member, io.BytesIO(contents))
            else:
                member.type, member.linkname = contents
                archive.addfile(member)


def test_tar_recipe_converts_audio_and_keeps_other_members_in_order():
    files = create_audio_files()
    other_files = [("z.txt", b"007"), ("._a.wav", b"metadata"), ("empty.json", b"")]
    links = [("link.wav", (tarfile.LNKTYPE, "a.wav")), ("directory.wav", (tarfile.DIRTYPE, ""))]
    write_tar([other_files[0], *((name, data) for name, data, _ in files), *links, *other_files[1:]])
    run_recipe("pyarrow", "__main__")
    audio_names = ["a.wav.mxv", "a.flac.mxv", "b.mxv", "é" * 120 + ".mxv", "link.mxv"]
    with tarfile.open("archives-mxv/shard.tar") as archive:
        assert archive.getnames() == ["z.txt", *audio_names, "directory.wav", "._a.wav", "empty.json"]
        for index, member in enumerate(archive):
            assert (member.mtime, member.mode, member.uname) == (1000.5 + index, 0o640, "ada")
        assert [(name, archive.extractfile(name).read()) for name, _ in other_files] == other_files
        for name, (_, _, expected) in zip(audio_names, [*files, files[0]], strict=True):
            assert_same_audio(mixvox.decode(archive.extractfile(name).read())[0], expected)


def test_conversion_recipe_keeps_whole_mp3_without_length_header():
    data = encode_with_soundfile("MP3", bitrate_mode="VARIABLE").replace(b"Xing", bytes(4), 1)
    assert mixvox.info(run_recipe("pyarrow")["encode_audio"](data, "a.mp3")).frames >= len(SPEECH)


def test_conversion_recipe_reports_undecodable_audio_and_commits_no_output():
    write_tar([("a.wav", encode_with_soundfile("WAV", samples=get_clip(0))), ("b.flac", b"not audio")])
    with pytest.raises(ValueError, match=r"b\.flac in archives.shard\.tar"):
        run_recipe("pyarrow", "__main__")
    assert not Path("archives-mxv/shard.tar").exists()
