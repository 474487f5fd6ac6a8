"""The names under which a trained mixture's arrays are stored in a model file. Decoders read them by these names."""

import numpy as np

from mixvox.arrays import Array, Float32
from mixvox.models.ar_mixture import ArMixture
from mixvox.models.mixture import GaussianMixture
from mixvox.models.mixture_io import get_mixture_arrays


def get_stored_arrays(mixture: GaussianMixture | ArMixture) -> dict[str, Float32]:
    """Return the arrays of `mixture` as float32, by their stored names."""
    arrays: dict[str, Array]
    if isinstance(mixture, ArMixture):
        arrays = {"weights": mixture.weights, "filters": mixture.filters, "excitations": mixture.excitations}
    else:
        arrays = get_mixture_arrays(mixture)
    return {name: np.asarray(array, np.float32) for name, array in arrays.items()}
