"""Embed each line of a text file, on all GPUs: `embed.py TEXTS.txt VECTORS.npy`.

Needs `pip install sentence-transformers`, and downloads a model of 90 MB.
"""

import sys
from pathlib import Path

import numpy
from sentence_transformers import SentenceTransformer
from tqdm import tqdm

import torchfoo as tfoo


def load():
    with tfoo.rank_zero_first():  # so that only one rank downloads it
        name = "sentence-transformers/all-MiniLM-L6-v2"
        return SentenceTransformer(name, device=str(tfoo.current_device()))


def embed(texts, model):
    return model.encode(texts, batch_size=len(texts))


source, target = sys.argv[1:]
texts = Path(source).read_text(encoding="utf-8").splitlines()
with tfoo.Ranks() as ranks:
    vectors = ranks.map(embed, texts, args=(ranks.keep(load),), batch_size=64)
    numpy.save(target, list(tqdm(vectors, total=len(texts))))
