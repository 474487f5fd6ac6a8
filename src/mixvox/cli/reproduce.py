"""`mixvox reproduce`: runs the experiments of the two papers, and writes a report."""

from pathlib import Path

import click

from mixvox.cli.console import Progress, enable_compilation_notice, format_count, print_message
from mixvox.errors import MixvoxError

_CORPUS_PATH = click.Path(exists=True, path_type=Path)
_OUTPUT_DIRECTORY = click.Path(file_okay=False, path_type=Path)
_MIN_TRAINING_SECONDS = 10  # The largest model needs at least one vector for each of its components.


def _find_timit_subset(path: Path, subset_name: str) -> Path:
    """Return the subdirectory `subset_name`, TRAIN or TEST, if `path` is a TIMIT tree, and otherwise `path`."""
    subdirectories = {child.name.upper(): child for child in path.iterdir() if child.is_dir()} if path.is_dir() else {}
    if "TIMIT" in subdirectories:
        return _find_timit_subset(subdirectories["TIMIT"], subset_name)
    return subdirectories[subset_name] if {"TRAIN", "TEST"} <= subdirectories.keys() else path


@click.command()
@click.argument("train", type=_CORPUS_PATH)
@click.argument("test", type=_CORPUS_PATH)
@click.option("-o", "--output", required=True, type=_OUTPUT_DIRECTORY, help="The directory for the report and models.")
@click.option("--quick", is_flag=True, help="Use less speech and fewer iterations, and finish in about a minute.")
@click.option("-f", "--force", is_flag=True, help="Start again, even if the output directory is not empty.")
def command(train: Path, test: Path, output: Path, quick: bool, force: bool) -> None:
    """Run the experiments of both papers: fit on the speech in TRAIN, measure on TEST, and write a report.

    For TIMIT, give its root directory as both. Run the same command again to resume after an interruption.
    """
    import pesq  # noqa: F401  (a missing package is then reported before any work is done)

    from mixvox.codecs.papers.model_based import SAMPLE_RATE
    from mixvox.evaluation.papers import ozerov_kleijn, samuelsson
    from mixvox.evaluation.papers.experiment_run import FULL_SIZE, QUICK_SIZE, ExperimentRun
    from mixvox.evaluation.papers.report import render_report_files
    from mixvox.training.corpus import Corpus

    train_corpus = Corpus.from_paths([_find_timit_subset(train, "TRAIN")])
    test_corpus = Corpus.from_paths([_find_timit_subset(test, "TEST")])
    train_paths, test_paths = ({path.resolve() for path in corpus.files} for corpus in (train_corpus, test_corpus))
    if common_paths := train_paths & test_paths:
        raise MixvoxError(
            f"TRAIN and TEST must be disjoint, but have {format_count(len(common_paths), 'file')} in common, "
            f"such as {min(common_paths)}"
        )
    run = ExperimentRun(train_corpus, test_corpus, output, QUICK_SIZE if quick else FULL_SIZE, restart=force)

    def describe_speech() -> str:
        train_seconds, test_seconds = (sum(map(len, c)) / SAMPLE_RATE for c in (run.train_clips, run.test_clips))
        if train_seconds < _MIN_TRAINING_SECONDS:
            raise MixvoxError(
                f"the largest model needs {_MIN_TRAINING_SECONDS} s of speech, but TRAIN has {train_seconds:.1f} s"
            )
        caveat = "This is a quick run, so the scores are approximate. " if quick else ""
        return (
            f"{caveat}Fitted on {train_seconds / 60:.1f} min of speech and measured on {test_seconds:.0f} s, at 8 kHz."
        )

    experiments = [*samuelsson.list_experiments(run), *ozerov_kleijn.list_experiments(run)]
    if reused_count := sum(run.has_result(name) for name, _ in experiments):
        reused = format_count(reused_count, "experiment")
        print_message(f"Reusing the results of {reused} in {output}; --force runs them again.")
    enable_compilation_notice()
    # The description is saved as a result, so that a completed run need not read the speech again.
    steps = [("speech", describe_speech), *experiments]
    with Progress("Reproducing", total=len(steps)) as progress:
        for index, (name, compute_result) in enumerate(steps):
            if not run.has_result(name):
                progress.set_completed(index, len(steps), name)
                run.save_result(name, compute_result())
    for file_name, data in render_report_files(run.results, run.results["speech"]):
        run.write_output(file_name, data)
    print_message(f"{output / 'report.md'}: {len(experiments)} experiments, with 3 figures")
