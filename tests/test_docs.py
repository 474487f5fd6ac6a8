"""The Python examples of each page run, top to bottom in one namespace, and the links between pages resolve."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = {str(path.relative_to(ROOT)): path for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]}
EXAMPLE_PATTERN = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
RECIPE_PATTERN = re.compile(r"^```py\n(.*?)^```", re.MULTILINE | re.DOTALL)  # needs a package outside the dev group


@pytest.fixture
def run_page_examples(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)

    def run_examples(name, recipe=None):
        text, namespace = PAGES[name].read_text("utf-8"), {"__name__": "__main__"}
        recipes = [match for match in RECIPE_PATTERN.finditer(text) if f"import {recipe}" in match[1]]
        assert bool(recipes) == bool(recipe)
        for example in [*EXAMPLE_PATTERN.finditer(text), *recipes]:
            lines_above = "\n" * text.count("\n", 0, example.start(1))  # so that a traceback points into the page
            exec(compile(lines_above + example[1], PAGES[name], "exec"), namespace)

    return run_examples


@pytest.mark.parametrize(
    "name", [name for name, path in PAGES.items() if EXAMPLE_PATTERN.search(path.read_text("utf-8"))]
)
def test_examples_run(name, run_page_examples):
    run_page_examples(name)


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/papers/*.py")), ids=lambda path: path.stem)
def test_paper_example_agrees_with_the_product_and_plots(path, tmp_path):
    runpy.run_path(path)["main"](tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_size > 10_000


def test_faiss_recipes_run(run_page_examples):
    pytest.importorskip("faiss")
    run_page_examples("docs/vectors.md", "faiss")


def test_corpus_conversion_recipes_run(run_page_examples):
    pytest.importorskip("lhotse")
    commands = "".join(re.findall(r"^```sh\n(.*?)^```", PAGES["docs/corpus.md"].read_text("utf-8"), re.M | re.S))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(["bash", "-ec", commands], env=os.environ | {"PATH": path}, check=True)
    assert not Path("flac").exists()
    run_page_examples("docs/corpus.md", "lhotse")


def read_prose(path):
    return re.sub(r"```.*?```", "", path.read_text("utf-8"), flags=re.DOTALL)


def list_anchors(path):
    """Return the anchor that GitHub gives to each heading."""
    headings = re.findall(r"^#+ (.*)", read_prose(path), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve_to_files_and_headings(name):
    page = PAGES[name]
    for file_name, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", re.sub("`[^`]*`", "", read_prose(page))):
        target = page.parent / file_name if file_name else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


def test_first_readme_example_imports_only_what_pip_installs():
    example = EXAMPLE_PATTERN.search(PAGES["README.md"].read_text("utf-8"))[1]
    modules = set(re.findall(r"^(?:import|from) (\w+)", example, re.MULTILINE))
    assert modules - sys.stdlib_module_names == {"mixvox", "numpy"}
