"""Serve a model that is split over all GPUs: `serve.py [PORT]`.

Needs `pip install fastapi uvicorn`. Try `curl localhost:8000/predict --json '[1, 2, 3, 4]'`.
"""

import sys
from contextlib import asynccontextmanager
from typing import Annotated

import torch
import uvicorn
from fastapi import Body, FastAPI, HTTPException

import torchfoo as tfoo


def load():
    """Each rank holds some rows of one layer."""
    weight = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
    return tfoo.shard(weight).to(tfoo.current_device())


def forward(rows, x):
    return tfoo.all_concat(rows @ torch.tensor(x, device=rows.device)).tolist()


@asynccontextmanager
async def lifespan(app):
    with tfoo.Ranks() as ranks:  # they close once the requests in flight are answered
        app.state.ranks, app.state.model = ranks, ranks.keep(load)
        yield


app = FastAPI(lifespan=lifespan)


@app.get("/health")
async def health():
    if app.state.ranks.closed:
        raise HTTPException(503, "the ranks have ended")
    return "ok"


@app.post("/predict")
def predict(x: Annotated[list[float], Body(min_length=4, max_length=4)]):
    """Not async, so FastAPI calls it in another thread, where SIGTERM doesn't end the call."""
    return app.state.ranks.run(forward, app.state.model, x)


if __name__ == "__main__":
    uvicorn.run(app, port=int(sys.argv[1]) if sys.argv[1:] else 8000)
