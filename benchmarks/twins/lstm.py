"""The `lstm` of in_torch.py: two layers over characters, with a label for each step."""

SYMBOLS, EMBEDDED, WIDTH = 65, 64, 128


def layers():
    from mokosh.units import LSTM, Embedding, Linear

    return [Embedding(SYMBOLS, EMBEDDED), LSTM(WIDTH, 2), Linear(SYMBOLS)]


def in_jax(rng, scanned=False):
    from .sequences_in_jax import lstm

    def uniform(*shape):
        return rng.uniform(-1, 1, shape) / WIDTH**0.5

    def network(params, x):
        table, cells, (weights, bias) = params
        xs = table[x.T]
        for cell in cells:
            xs = lstm(cell, xs)
        return (xs @ weights + bias).swapaxes(0, 1)

    cells = [
        (uniform(inputs, 4 * WIDTH), uniform(WIDTH, 4 * WIDTH), uniform(2, 4 * WIDTH))
        for inputs in (EMBEDDED, WIDTH)
    ]
    head = uniform(WIDTH, SYMBOLS), uniform(SYMBOLS)
    return (rng.standard_normal((SYMBOLS, EMBEDDED)), cells, head), network
