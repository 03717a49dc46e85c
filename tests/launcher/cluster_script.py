"""The script that the cluster tests run. These act in a slave's environment:

HOLD=FILE       stops it inside a job, until the file is removed
DIE=KIND:N      ends it at its Nth request of a kind, such as "merge"
REQUESTS=FILE   has each request that it gets written there
NO_PEERS=1      fails its connections to other slaves
"""

import json
import os
import time
from collections import Counter
from pathlib import Path

import numpy as np

from mokosh import units as u
from mokosh.engine import Unit
from mokosh.launcher import Choice, Range
from mokosh.loaders import Dataset, FullBatchLoader
from mokosh.units.training.shards.store import Store


class Numbered(Dataset):
    def __init__(self, path):
        self.x = np.random.default_rng(0).standard_normal((500, 6))
        if path:
            self.x += np.load(path)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, at):
        return {"x": self.x[at], "y": int(self.x[at, 0] > self.x[at, 1]), "number": at}

    def splits(self):
        return {"train": range(403), "valid": range(403, 470), "test": range(470, 500)}


class Census(u.Monitor):
    reads, writes = ("number",), ("seen", "distinct")

    def before_epoch(self, now):
        self.numbers = []

    def after_step(self, now):
        self.numbers += now["number"].tolist()

    def after_epoch(self, now):
        now["seen"], now["distinct"] = len(self.numbers), len(set(self.numbers))


class Crash(Exception):
    """Simulated. It is no AssertionError, which the product's own asserts would raise too."""


class Hold(Unit):
    def run(self):
        if self.step == 5 and (name := os.environ.get("HOLD")):
            if name == "raise":
                raise Crash("a slave's own mistake")
            Path(name).write_text(str(os.getpid()))
            while Path(name).exists():
                time.sleep(0.02)


class Shrink(u.Monitor):
    """Changes weights on the master, between two rounds."""

    modes = ("train",)

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def after_step(self, now):
        if now.step % 30 == 0:
            self.layer.parameters["weights"].map_write()[...] *= 0.5


def watch_requests(serve=Store.serve):
    counts = Counter()

    async def watched(store, request):
        kind = request["do"]
        counts[kind] += 1
        if os.environ.get("DIE") == f"{kind}:{counts[kind]}":
            os._exit(1)
        if "REQUESTS" in os.environ:
            with open(os.environ["REQUESTS"], "a") as file:  # all else must be plain values
                print(json.dumps({k: x for k, x in request.items() if k != "data"}), file=file)
        if "NO_PEERS" in os.environ and kind in ("merge", "gather"):
            raise ConnectionRefusedError
        return await serve(store, request)

    Store.serve = watched


if os.environ.keys() & {"DIE", "REQUESTS", "NO_PEERS"}:
    watch_requests()


def build(lr=Range(0.01, 1e-4, 1.0), width=Choice(8, 16), epochs=4, shift="", shrink=False):  # noqa: B008
    layers = [u.Dense(width), u.BatchNorm(), u.ReLU(), u.Dropout(0.1), u.Dense(2)]
    loader, solver = FullBatchLoader(Numbered(shift), 8), u.AdamW(lr, schedule=u.Cosine())
    monitors = [Census(), u.F1(), *([Shrink(layers[0])] if shrink else [])]
    trainer = u.Trainer(loader, layers, solver=solver, epochs=epochs, monitors=monitors)
    trainer.insert(Hold(), after=trainer.metrics)
    return trainer
