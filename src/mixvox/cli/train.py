"""`mixvox train`: fits a codec's model to a corpus."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click

from mixvox.cli.console import Progress, enable_compilation_notice, format_count, format_size, print_message
from mixvox.cli.options import POSITIVE_INTEGER, add_force_option
from mixvox.corpus.overwrite_checks import check_not_overwriting, check_output_absent
from mixvox.errors import MixvoxError
from mixvox.training.configurations import BUNDLED_MODEL_KEYWORD, CONFIGURATIONS, get_default_options
from mixvox.training.job import ProgressCallback, TrainingJob


@contextmanager
def _show_stage_progress(label: str) -> Iterator[ProgressCallback]:
    with Progress(label) as progress:
        yield progress.set_completed


class _CodecOption(click.Option):
    """An option that sets the field of the same name in a training configuration.

    Its help text lists the codecs whose configurations have that field, and their defaults.
    """

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        flags, help_text = super().get_help_record(ctx) or ("", "")
        codec_defaults = [
            codec if defaults[self.name] is None else f"{codec}: {defaults[self.name]}"
            for codec in CONFIGURATIONS
            if self.name in (defaults := get_default_options(codec))
        ]
        return flags, f"{help_text}  [{'; '.join(codec_defaults)}]"


_add_codec_option = partial(click.option, cls=_CodecOption, default=None)
_FILE_PATH = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument(
    "corpus_paths", metavar="CORPUS...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path)
)
@click.option(
    "--codec",
    default="adaptive",
    show_default=True,
    type=click.Choice(list(CONFIGURATIONS)),
    help="The codec that will use the model.",
)
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False), help="The model file.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="The random seed.  [default: 0]")
@add_force_option
@_add_codec_option("--steps", type=POSITIVE_INTEGER, metavar="N", help="The number of training iterations.")
@_add_codec_option(
    "--from", "initial_model", metavar="MODEL", help="Fine-tune this model file; 'shipped' is the bundled one."
)
@_add_codec_option("--checkpoint", type=_FILE_PATH, help="Save progress to this file, and resume from it.")
@_add_codec_option("--device", metavar="NAME", help="The PyTorch device, such as cuda.")
@_add_codec_option("--live/--no-live", help="Train for packets instead of files.")
@_add_codec_option("--fast/--no-fast", help="Compile the network. Requires a C++ compiler.")
@_add_codec_option("--bfloat16/--no-bfloat16", help="Multiply in bfloat16, which is faster if the processor has it.")
@_add_codec_option("--learned-losses/--no-learned-losses", help="Fine-tune with Whisper features and a discriminator.")
@_add_codec_option("--batch-size", type=POSITIVE_INTEGER, metavar="N", help="The number of clips in each step.")
@_add_codec_option("--sample-rate", type=int, metavar="HZ", help="The sample rate at which the model codes.")
@_add_codec_option("--components", type=int, metavar="M", help="The number of Gaussians in the mixture.")
@_add_codec_option("--dimension", type=int, metavar="K", help="The number of samples in a vector.")
@_add_codec_option("--order", type=POSITIVE_INTEGER, metavar="P", help="The order of the autoregressive filters.")
@_add_codec_option("--vectors", type=POSITIVE_INTEGER, metavar="N", help="The maximum number of training vectors.")
@_add_codec_option("--saw/--no-saw", help="Use spectral amplitude warping.")
@_add_codec_option("--shape-gain/--no-shape-gain", help="Code each vector's gain separately from its shape.")
@_add_codec_option("--allocation", type=click.Choice(["equal", "high-rate"]), help="How components share the bits.")
@_add_codec_option("--tune", type=click.Choice(["snr", "pesq"]), help="The metric that the compander is tuned for.")
def command(corpus_paths: tuple[Path, ...], codec: str, output: str, seed: int, force: bool, **options: Any) -> None:
    """Train a model on the audio files and directories in CORPUS. Use it with `mixvox encode --model`."""
    from mixvox.evaluation.metrics import get_tuning_metric
    from mixvox.files.output import open_destination
    from mixvox.training.corpus import Corpus

    explicit_options = {name: value for name, value in options.items() if value is not None}
    for parameter in command.params:
        if parameter.name in explicit_options and parameter.name not in get_default_options(codec):
            raise MixvoxError(f"{parameter.opts[0]} does not apply to --codec {codec}")
    corpus, output_path = Corpus.from_paths(corpus_paths), Path(output)
    initial_model_path = None if options["initial_model"] == BUNDLED_MODEL_KEYWORD else options["initial_model"]
    check_not_overwriting(output_path, "in the corpus", *corpus.files)
    check_not_overwriting(output_path, "the initial model", initial_model_path)
    check_not_overwriting(output_path, "the checkpoint", options["checkpoint"])
    check_output_absent(output_path, force)
    enable_compilation_notice()

    configuration = CONFIGURATIONS[codec](**explicit_options)
    with open_destination(output, replace=force) as stream:
        model = configuration.train_model(TrainingJob(corpus, seed, _show_stage_progress, get_tuning_metric))
        stream.write(model.data)
    size, file_count = format_size(len(model.data)), format_count(len(corpus.files), "file")
    print_message(f"{output}: {codec} model {model.hash}, {size}, from {file_count}")
