"""The sequence layers of the networks in peers.py, in PyTorch and in JAX.

Each takes (batch, steps, width): ("linear", width), ("gru", width), ("lstm", width), and
("block", heads), a causal transformer block with no biases.
"""

import numpy as np

GATES = {"gru": 3, "lstm": 4}
KINDS = ("linear", "block", *GATES)


def multiply_adds(layer, steps, width):
    kind, size = layer
    if kind == "block":
        return steps * width * (12 * width + steps)  # half of the scores are masked
    return steps * size * (width if kind == "linear" else GATES[kind] * (width + size))


def in_torch(layer, width):
    from torch import nn

    from .in_torch import Block

    kind, size = layer
    if kind == "linear":
        return nn.Linear(width, size)
    if kind == "block":
        return Block(width, size)

    class Outputs(nn.GRU if kind == "gru" else nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0]

    return Outputs(width, size, batch_first=True)


def new_in_jax(rng, layer, width):
    def matrix(inputs, outputs):
        return np.float32(rng.uniform(-1, 1, (inputs, outputs)) / inputs**0.5)

    kind, size = layer
    if kind == "linear":
        return matrix(width, size), np.zeros(size, "f4")
    if kind == "block":
        shapes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
        return np.ones((2, width), "f4"), *(matrix(*shape) for shape in shapes)
    gates = GATES[kind] * size
    return matrix(width, gates), matrix(size, gates), np.zeros((2, gates), "f4")


def in_jax(layer, params, x):
    from .sequences_in_jax import block, gru, lstm

    kind, size = layer
    if kind == "linear":
        return x @ params[0] + params[1]
    if kind == "block":
        return block(params, x.reshape(-1, x.shape[2]), x.shape[1], size).reshape(x.shape)
    return (gru if kind == "gru" else lstm)(params, x.swapaxes(0, 1)).swapaxes(0, 1)
