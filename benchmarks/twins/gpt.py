"""`GPT` of in_torch.py, in our layers and in JAX."""

import numpy as np

SYMBOLS, LENGTH, WIDTH, HEADS, DEPTH = 65, 64, 128, 4, 4


def layers():
    from mokosh.units import Embedding, LayerNorm, Linear, PositionalEmbedding, TransformerBlock

    symbols = Embedding(SYMBOLS, WIDTH)
    blocks = [
        TransformerBlock(HEADS, norm_first=True, activation="gelu", causal=True, bias=False)
        for _ in range(DEPTH)
    ]
    head = Linear(SYMBOLS, bias=False, tied_to=symbols)
    return [symbols, PositionalEmbedding(LENGTH), *blocks, LayerNorm(bias=False), head]


def in_jax(rng, scanned=False):
    from .sequences_in_jax import block, layer_norm

    def new_block():
        shapes = (WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)
        matrices = [rng.uniform(-1, 1, shape) / np.sqrt(shape[0]) for shape in shapes]
        return [np.ones(WIDTH), np.ones(WIDTH)], *matrices

    def network(params, tokens):
        x = (params["symbols"][tokens] + params["places"]).reshape(-1, WIDTH)
        for own in params["blocks"]:
            x = block(own, x, LENGTH, HEADS)
        return (layer_norm(x, params["norm"]) @ params["symbols"].T).reshape(*tokens.shape, SYMBOLS)

    params = {
        "symbols": rng.normal(0, 0.02, (SYMBOLS, WIDTH)),
        "places": np.zeros((LENGTH, WIDTH)),
        "blocks": [new_block() for _ in range(DEPTH)],
        "norm": np.ones(WIDTH),
    }
    return params, network
