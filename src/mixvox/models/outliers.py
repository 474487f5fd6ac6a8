"""Detection of outliers in training data, such as a row that holds the sentinel 1e9 for a missing value.

Variances are sums of squares, so one such row can outweigh all the others. A mixture can give a distant cluster its own
component, but only if the cluster has enough rows to fit one, and is near enough that float32 resolves the other rows.
"""

import numpy as np

from mixvox.arrays import Array

_MEDIAN_SAMPLE_ROWS = 1000  # The median is estimated from about this many rows.
_MAX_OUTLIER_FRACTION = 1 / 4
# A cluster is too small for its own component if it is within either of these limits.
_SMALL_CLUSTER_ROWS, _SMALL_CLUSTER_FRACTION = 8, 1 / 200
# Rows are outliers if their squared distance exceeds the mean squared distance of the nearer rows by these ratios.
_SMALL_CLUSTER_RATIO = 10.0**2
_LARGE_CLUSTER_RATIO = 1e5**2


def find_outliers(vectors: Array) -> Array:
    """Return a boolean mask of the (rows, K) `vectors` that are much further from the median than the others."""
    median = np.median(vectors[:: max(len(vectors) // _MEDIAN_SAMPLE_ROWS, 1)].astype(np.float64), axis=0)
    centred = vectors - median
    squared_distances = np.vecdot(centred, centred)
    sorted_distances = np.sort(squared_distances[squared_distances > 0])  # Duplicates of the median give no scale.
    row_count = len(sorted_distances)

    # Each candidate threshold divides the sorted rows into the first `inlier_count` and the rest.
    inlier_counts = np.arange(row_count - int(_MAX_OUTLIER_FRACTION * row_count), row_count)
    ratios = sorted_distances[inlier_counts] / (np.cumsum(sorted_distances)[inlier_counts - 1] / inlier_counts)
    is_small_cluster = row_count - inlier_counts <= max(_SMALL_CLUSTER_ROWS, _SMALL_CLUSTER_FRACTION * row_count)
    split_indices = inlier_counts[ratios > np.where(is_small_cluster, _SMALL_CLUSTER_RATIO, _LARGE_CLUSTER_RATIO)]
    return np.asarray(squared_distances >= (sorted_distances[split_indices[0]] if len(split_indices) else np.inf))
