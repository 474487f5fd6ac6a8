"""The tensors that represent a Gaussian mixture in a model file, and the limits on their values.

Normative (bit-exact).
"""

import numpy as np

from mixvox.arrays import Array
from mixvox.models.file import ModelFile
from mixvox.models.mixture import GaussianMixture

# The quantisers' kernels are safe for any values in these (min, max) ranges.
VARIANCE_RANGE = 1e-18, 1e9
_MEAN_RANGE = -1e6, 1e6
_WEIGHT_RANGE = 1e-30, 1
_BASIS_RANGE = -1.001, 1.001


def get_mixture_arrays(mixture: GaussianMixture, prefix: str = "") -> dict[str, Array]:
    """Return the arrays of `mixture` under their stored tensor names, each of which starts with `prefix`."""
    return {
        prefix + "weights": mixture.weights,
        prefix + "means": mixture.means,
        prefix + "variances": mixture.variances,
        prefix + "bases": mixture.bases,
    }


def read_mixture(
    model: ModelFile, component_count: int | range, dimension: int | range, prefix: str = ""
) -> GaussianMixture:
    """Return the validated mixture whose tensor names start with `prefix`.

    `component_count` and `dimension` are each the required size, or the range of allowed sizes.
    """
    means = model.get_bounded_array(prefix + "means", *_MEAN_RANGE, component_count, dimension)
    return GaussianMixture(
        model.get_bounded_array(prefix + "weights", *_WEIGHT_RANGE, len(means)),
        means,
        model.get_bounded_array(prefix + "variances", *VARIANCE_RANGE, *means.shape),
        model.get_bounded_array(prefix + "bases", *_BASIS_RANGE, *means.shape, means.shape[1]).astype(np.float32),
    )
