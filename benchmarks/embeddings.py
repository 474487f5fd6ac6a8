"""Create the input of vectors.py: MiniLM embeddings of 10,000 sentences from the standard library's docstrings.

    python benchmarks/embeddings.py minilm.npz

It requires PyTorch and transformers, and downloads the model.
"""

import ast
import re
import sys
import sysconfig
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
TRAIN_COUNT, TEST_COUNT, BATCH_SIZE = 9000, 1000, 100
SENTENCE_LENGTH_RANGE = range(25, 161)  # in characters


def collect_sentences() -> list[str]:
    library_directory, sentences = Path(sysconfig.get_path("stdlib")), set()
    for path in library_directory.rglob("*.py"):
        if {"site-packages", "test", "tests"}.isdisjoint(path.relative_to(library_directory).parts):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                    sentences.update(re.split(r"(?<=\.) ", " ".join((ast.get_docstring(node) or "").split())))
    return sorted(sentence for sentence in sentences if len(sentence) in SENTENCE_LENGTH_RANGE)


def main(output_path: str) -> None:
    rng = np.random.default_rng(0)
    sentences = rng.choice(collect_sentences(), TRAIN_COUNT + TEST_COUNT, replace=False).tolist()
    sentences.sort(key=len)  # Batches of similar lengths need less padding.
    tokenizer, model, embeddings = AutoTokenizer.from_pretrained(MODEL_NAME), AutoModel.from_pretrained(MODEL_NAME), []
    with torch.inference_mode():
        for batch in batched(sentences, BATCH_SIZE, strict=False):
            tokens = tokenizer(list(batch), padding=True, return_tensors="pt")
            sums = (model(**tokens).last_hidden_state * tokens.attention_mask[:, :, None]).sum(1)
            embeddings.append(torch.nn.functional.normalize(sums).numpy())
    train, test = np.split(rng.permutation(np.concatenate(embeddings)), [TRAIN_COUNT])
    np.savez(output_path, train=train, test=test)


if __name__ == "__main__":
    main(sys.argv[1])
