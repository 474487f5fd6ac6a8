"""Compare mixvox's EM with scikit-learn's on Samuelsson's problem: 70,000 vectors of 32 samples, and 64 components.

    python benchmarks/em.py DIRECTORY

DIRECTORY holds speech. Both fits start from the same mixture and run on one thread. scikit-learn is given float32,
with which it is faster.
"""

import time
import warnings
from pathlib import Path

import click
import numpy as np
import sklearn.mixture
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from mixvox.codecs.papers.gmm import GmmSettings
from mixvox.models.mixture import fit_mixture
from mixvox.training.corpus import Corpus
from mixvox.training.gmm import draw_vectors

VECTOR_COUNT, COMPONENT_COUNT, VARIANCE_FLOOR = 70_000, 64, 1e-4


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, path_type=Path))
@click.option("--iterations", default=20, show_default=True)
def main(directory, iterations):
    settings = GmmSettings()
    vectors = draw_vectors(Corpus.from_paths([directory]).read_clips(settings.sample_rate), settings, VECTOR_COUNT)
    initial_mixture = fit_mixture(vectors, COMPONENT_COUNT, max_iterations=1, variance_floor=VARIANCE_FLOOR)
    precisions = np.linalg.inv(initial_mixture.compute_covariances())
    sklearn_mixture = sklearn.mixture.GaussianMixture(
        COMPONENT_COUNT,
        max_iter=iterations,
        tol=0,
        reg_covar=VARIANCE_FLOOR * vectors.var(axis=0).mean(),
        init_params="random_from_data",
        weights_init=initial_mixture.weights,
        means_init=initial_mixture.means,
        precisions_init=(precisions + precisions.mT) / 2,
    )
    warnings.simplefilter("ignore", ConvergenceWarning)
    with threadpool_limits(1):
        start_time = time.process_time()
        mixvox_mixture = fit_mixture(
            vectors,
            COMPONENT_COUNT,
            max_iterations=iterations,
            tolerance=0,
            variance_floor=VARIANCE_FLOOR,
            initial_mixture=initial_mixture,
        )
        mixvox_seconds, start_time = time.process_time() - start_time, time.process_time()
        sklearn_mixture.fit(vectors)
        sklearn_seconds = time.process_time() - start_time

    print(f"{len(vectors):,} vectors, {iterations} iterations")
    for name, seconds, log_likelihood in [
        ("mixvox", mixvox_seconds, mixvox_mixture.compute_log_density(vectors).mean()),
        ("scikit-learn", sklearn_seconds, sklearn_mixture.score(vectors)),
    ]:
        print(f"{name:13}{seconds / iterations:6.3f} s per iteration, log likelihood {log_likelihood:.4f}")
    print(f"{sklearn_seconds / mixvox_seconds:.1f} times as fast")


if __name__ == "__main__":
    main()
