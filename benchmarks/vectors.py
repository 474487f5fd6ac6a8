"""Compare MixtureQuantizer with Faiss's PQ and RaBitQ, on one core, at about 1, 2 and 4 bits per dimension.

    python benchmarks/vectors.py FILE.npz

The file holds the arrays `train` and `test`, whose dimension must be a multiple of 8.
"""

import pickle
import sys
from functools import partial

import faiss
import numpy as np
from threadpoolctl import threadpool_limits
from timing import measure_min_seconds, print_table

from mixvox import MixtureQuantizer

QUERY_COUNT, NEIGHBOUR_COUNT = 300, 10
HEADER = "Bytes", "Quantiser", "dB", "Recall", "Model, MB", "Fit, s", "Encode, µs", "Decode, µs", "Search, ms"


class Dataset:
    """The error is measured on the test rows. The first of them are also the queries, and all others the database."""

    def __init__(self, path):
        self.train, self.test = (np.load(path)[name].astype(np.float32) for name in ("train", "test"))
        self.queries, self.database = self.test[:QUERY_COUNT], np.concatenate([self.test[QUERY_COUNT:], self.train])
        self.true_neighbours = faiss.knn(self.queries, self.database, NEIGHBOUR_COUNT)[1]

    def measure_quantizer(self, name, model_bytes, fit_seconds, encode, decode, search=None):
        """Return a row of the table. `search` returns the database indices of each query's nearest neighbours."""
        codes, row_count = encode(self.test), len(self.test)
        encode_us = f"{1e6 * measure_min_seconds(partial(encode, self.test)) / row_count:.1f}"
        snr_db = decode_us = recall = search_ms = ""
        if decode:
            snr_db = f"{10 * np.log10(self.test.var(axis=0).mean() / np.mean((decode(codes) - self.test) ** 2)):.1f}"
            decode_us = f"{1e6 * measure_min_seconds(partial(decode, codes)) / row_count:.1f}"
        if search:
            recall = f"{(search()[:, :, None] == self.true_neighbours[:, None]).sum() / self.true_neighbours.size:.2f}"
            search_ms = f"{1000 * measure_min_seconds(search):.0f}"
        code_bytes = round(memoryview(codes).nbytes / row_count)
        return (
            code_bytes,
            name,
            snr_db,
            recall,
            model_bytes / 1e6,
            f"{fit_seconds:.1f}",
            encode_us,
            decode_us,
            search_ms,
        )


def measure_faiss(dataset, name, factory_string):
    index = faiss.index_factory(dataset.train.shape[1], factory_string)
    fit_seconds = measure_min_seconds(partial(index.train, dataset.train), rounds=1)
    model_bytes = len(faiss.serialize_index(index))
    index.add(dataset.database)
    decode = index.sa_decode if name == "PQ" else None  # RaBitQ's decoder uses only the first bit of each dimension.

    def search():
        return index.search(dataset.queries, NEIGHBOUR_COUNT)[1]

    return dataset.measure_quantizer(name, model_bytes, fit_seconds, index.sa_encode, decode, search)


def measure_mixvox(dataset, quantizer, fit_seconds, bits):
    model_bytes, codes = len(pickle.dumps(quantizer)), quantizer.encode(dataset.database, bits)
    encode, decode = partial(quantizer.encode, bits=bits), partial(quantizer.decode, bits=bits)
    encode_stream = partial(quantizer.encode_stream, bits=bits)

    def search():
        return quantizer.search(dataset.queries, codes, bits, NEIGHBOUR_COUNT)[1]

    yield dataset.measure_quantizer("mixvox rows", model_bytes, fit_seconds, encode, decode, search)
    yield dataset.measure_quantizer("mixvox stream", model_bytes, fit_seconds, encode_stream, quantizer.decode_stream)


def generate_rows(dataset):
    quantizer, dimension = MixtureQuantizer(random_state=0), dataset.train.shape[1]
    fit_seconds = measure_min_seconds(partial(quantizer.fit, dataset.train), rounds=2)
    for bits_per_dimension in (1, 2, 4):
        yield measure_faiss(dataset, "PQ", f"PQ{bits_per_dimension * dimension // 8}np")
        yield from measure_mixvox(dataset, quantizer, fit_seconds, bits_per_dimension * dimension)
        yield measure_faiss(dataset, f"RaBitQ, {bits_per_dimension}-bit", f"RR,RaBitQ{bits_per_dimension}")


if __name__ == "__main__":
    with threadpool_limits(1):
        print_table(HEADER, generate_rows(Dataset(sys.argv[1])))
