"""784-100-10 on MNIST (LeCun, Cortes and Burges): mokosh run examples/mnist_mlp.py

VELES published 1.48% error for these layers, with tanh and plain images. This recipe adds shifts of
one pixel, which give most of the gain, and also ReLU, AdamW and a cosine schedule.
"""

from mokosh.loaders import FullBatchLoader, Shift, open_dataset
from mokosh.units import AdamW, Cosine, Dense, ReLU, Trainer, WarmUp


def build(data="mnist", shift=1, lr=0.003, decay=0.05, epochs=40, validation=0.0):
    pipeline = [Shift(shift)] if shift else []
    loader = FullBatchLoader(
        open_dataset(data), 128, validation_ratio=validation, pipeline=pipeline
    )
    solver = AdamW(lr, weight_decay=decay, schedule=WarmUp(1, Cosine()))
    return Trainer(loader, [Dense(100), ReLU(), Dense(10)], solver=solver, epochs=epochs)
