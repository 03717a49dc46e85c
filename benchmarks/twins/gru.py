"""The `gru` of in_torch.py: one small layer over a long series, with one label."""

FEATURES, WIDTH, CLASSES = 8, 64, 10


def layers():
    from mokosh.units import GRU, Dense

    return [GRU(WIDTH, output="last"), Dense(CLASSES)]


def in_jax(rng, scanned=False):
    from .sequences_in_jax import gru

    def uniform(*shape):
        return rng.uniform(-1, 1, shape) / WIDTH**0.5

    def network(params, x):
        (by_x, x_bias), (by_h, h_bias), (weights, bias) = params
        last = gru((by_x, by_h, (x_bias, h_bias)), x.swapaxes(0, 1), every_step=False)
        return last @ weights + bias

    shapes = (FEATURES, 3 * WIDTH), (WIDTH, 3 * WIDTH), (WIDTH, CLASSES)
    return [(uniform(*shape), uniform(shape[1])) for shape in shapes], network
