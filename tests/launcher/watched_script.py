"""A run with hostile names, which stays in its third epoch until the file "go" appears."""

import os
import time

import numpy as np

from mokosh.launcher import Range
from mokosh.loaders import Dataset, Flip, FullBatchLoader, Pipeline
from mokosh.units import SGD, Dense, Monitor, Trainer

HOSTILE = "<img src=x onerror=\"document.title='owned'\"> $x^$ |*"
CLASSES = np.array([HOSTILE, "cat", "dog"])


class Hold(Monitor):
    every = None

    def __init__(self, holds):
        super().__init__(name=HOSTILE)
        self.holds = holds

    def before_epoch(self, now):
        self.log.info("%s", HOSTILE)
        while self.holds and now.epoch == 3 and not os.path.exists("go"):
            self.root.heartbeat()
            time.sleep(0.02)


class Scenes(Dataset):
    def __len__(self):
        return 150

    def __getitem__(self, index):
        x = np.random.default_rng(index).integers(0, 150, (12, 12, 3), np.uint8)
        x[:, :4, index % 3] += 100
        label = index + (index % 10 == 0)  # a tenth is mislabelled
        extra = {"mask": (x[..., 0] > 120).astype(np.uint8), "boxes": np.array([[0.0, 1, 4, 9]])}
        return {
            "x": x,
            "y": CLASSES[label % 3],
            "pulse": np.sin(np.arange(40.0)),
            "note": HOSTILE,
        } | extra

    def splits(self):
        return {"train": range(90), "valid": range(90, 140), "test": range(140, 150)}


def build(lr=Range(0.003, 0.001, 0.01), holds=False, flips=False, epochs=5):  # noqa: B008
    pipeline = Pipeline([Flip(1.0)] * flips, masks=["mask"], boxes=["boxes"])
    loader = FullBatchLoader(Scenes(), 30, pipeline=pipeline)
    return Trainer(loader, [Dense(3)], solver=SGD(lr), epochs=epochs, monitors=Hold(holds))
