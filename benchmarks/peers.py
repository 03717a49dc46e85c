"""The four reference networks, and the peers' ways to train those and others like them.

Needs torch==2.13.0 (its CPU build) or jax and jaxlib.
Each peer gets its best honest form: data resident as one tensor, no DataLoader,
fused SGD, channels-last, a scanned epoch in JAX. Compile time is left out.
"""

import ast
import functools

import numpy as np
from twins import images, sequence_layers

# A network is (batch, layers), and may add its solver, "sgd" or "adamw", and a sample's shape.
# A layer is ("conv", filters, size, pad) with an optional stride and groups, ("dense", width),
# "bn", "relu", "tanh" or "pool"; or "fork" and later "join", which adds what went into the fork.
# "rows" makes an image a sequence for twins/sequence_layers.py, and "mean" averages its steps.
NETS = {
    "mlp": (60, [("dense", 100), "tanh", ("dense", 10)]),
    "wide": (256, [("dense", 1024), "relu", ("dense", 1024), "relu", ("dense", 10)]),
    "lenet": (
        64,
        [
            ("conv", 20, 5, 0),
            "pool",
            ("conv", 50, 5, 0),
            "pool",
            ("dense", 500),
            "relu",
            ("dense", 10),
        ],
    ),
    "vgg": (
        128,
        [
            ("conv", 32, 3, 1),
            "bn",
            "relu",
            ("conv", 32, 3, 1),
            "bn",
            "relu",
            "pool",
            ("conv", 64, 3, 1),
            "bn",
            "relu",
            ("conv", 64, 3, 1),
            "bn",
            "relu",
            "pool",
            ("dense", 128),
            "relu",
            ("dense", 10),
        ],
    ),
}
N, SHAPE = 60000, (28, 28, 1)


def network(name):
    """The batch, the layers, the solver and a sample's shape, by name or from a literal."""
    given = NETS.get(name) or ast.literal_eval(name)
    return (*given, *("sgd", SHAPE)[len(given) - 2 :])


def samples(shape):
    rng = np.random.default_rng(0)
    return rng.standard_normal((N, *shape), np.float32), rng.integers(0, 10, N)


def stride_of(layer):
    return (*layer, 1)[4]


def groups_of(layer):
    return (*layer, 1, 1)[5]


def shapes(layers, shape=SHAPE):
    """Yield each layer with the (height, width, channels) that enters it."""
    h, w, c = shape
    for layer in layers:
        yield layer, (h, w, c)
        if layer == "pool":
            h, w = h // 2, w // 2
        elif layer[0] == "conv":
            h = w = (h + 2 * layer[3] - layer[2]) // stride_of(layer) + 1
            c = layer[1]
        elif layer[0] == "dense":
            h, w, c = 1, 1, layer[1]
        elif layer == "rows":
            w, c = 1, w * c
        elif layer == "mean":
            h = 1
        elif layer[0] in ("linear", *sequence_layers.GATES):
            c = layer[1]


def flops(layers, shape=SHAPE):
    """Multiply-add work of one sample's training step; the first layer needs no input gradient."""
    total, passes = 0, 2
    for layer, (h, w, c) in shapes(layers, shape):
        if layer[0] == "conv":
            out = (h + 2 * layer[3] - layer[2]) // stride_of(layer) + 1
            total += passes * 2 * out * out * layer[1] * layer[2] ** 2 * c // groups_of(layer)
        elif layer[0] == "dense":
            total += passes * 2 * h * w * c * layer[1]
        elif layer[0] in sequence_layers.KINDS:
            total += passes * 2 * sequence_layers.multiply_adds(layer, h, c)
        else:
            continue
        passes = 3
    return total


def torch_parts(layers, x, y, device="cpu", wrap=lambda net: net, solver="sgd"):
    """The solver, and the loss as a function of a batch's indices."""
    import torch
    from torch import nn

    class Residual(nn.Sequential):
        def forward(self, a):
            return super().forward(a) + a

    class Mean(nn.Module):
        def forward(self, a):
            return a.mean(1)

    conv = layers[0][0] == "conv"
    mods, fork, flat = [], 0, not conv
    for layer, (h, w, c) in shapes(layers, x.shape[1:]):
        if layer == "fork":
            fork = len(mods)
        elif layer == "join":
            mods[fork:] = [Residual(*mods[fork:])]
        elif layer[0] == "conv":
            window = layer[2], stride_of(layer), layer[3]
            mods.append(nn.Conv2d(c, layer[1], *window, groups=groups_of(layer)))
        elif layer[0] in sequence_layers.KINDS:
            mods.append(sequence_layers.in_torch(layer, c))
        elif layer[0] == "dense":
            if not flat:
                mods.append(nn.Flatten())
            mods.append(nn.Linear(h * w * c, layer[1]))
            flat = True
        else:
            mods.append(
                {
                    "bn": nn.BatchNorm1d(c) if flat else nn.BatchNorm2d(c),
                    "relu": nn.ReLU(True),
                    "tanh": nn.Tanh(),
                    "pool": nn.MaxPool2d(2),
                    "rows": nn.Unflatten(1, (h, w * c)),
                    "mean": Mean(),
                }[layer]
            )
    net = wrap(nn.Sequential(*mods).to(device, memory_format=torch.channels_last))
    xs = torch.from_numpy(x).to(device)
    xs = xs.permute(0, 3, 1, 2) if conv else xs.reshape(N, -1)
    ys = torch.from_numpy(y).to(device)
    if solver == "sgd":
        opt = torch.optim.SGD(net.parameters(), 0.01, 0.9, fused=True)
    else:
        opt = torch.optim.AdamW(net.parameters(), fused=True)

    def loss(i):
        return nn.functional.cross_entropy(net(xs.index_select(0, i)), ys.index_select(0, i))

    return opt, loss


def torch_step(batch, layers, x, y, compiled, solver="sgd", mixed=False):
    import torch

    opt, loss = torch_parts(layers, x, y, solver=solver)
    loss = torch.autocast("cpu", torch.bfloat16)(loss) if mixed else loss
    loss = torch.compile(loss) if compiled else loss

    def run(order):
        for i in torch.from_numpy(order):
            opt.zero_grad()
            loss(i).backward()
            opt.step()

    return run


def jax_adamw(state, g):
    """The parameters, both moments and the step count, after a step with the gradients `g`."""
    import jax
    import jax.numpy as jnp

    p, m, v, t = state
    t = t + 1
    m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, g)
    v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, g)
    rate, unbias = 1e-3 / (1 - 0.9**t), jax.lax.rsqrt(1 - 0.999**t)
    p = jax.tree.map(
        lambda p, m, v: p * (1 - 1e-5) - rate * m / (jnp.sqrt(v) * unbias + 1e-8), p, m, v
    )
    return p, m, v, t


def jax_step(batch, layers, x, y, scanned, dtype="float32", solver="sgd"):
    import jax
    import jax.numpy as jnp

    rng, params = np.random.default_rng(0), []
    for layer, (h, w, c) in shapes(layers, x.shape[1:]):
        if layer[0] in ("conv", "dense"):
            s = h * w * c, layer[1]
            if layer[0] == "conv":
                s = layer[2], layer[2], c // groups_of(layer), layer[1]
            params.append(
                (jnp.float32(rng.normal(size=s) / np.prod(s[:-1]) ** 0.5), jnp.zeros(layer[1]))
            )
        elif layer[0] in sequence_layers.KINDS:
            params.append(jax.tree.map(jnp.asarray, sequence_layers.new_in_jax(rng, layer, c)))
        else:
            params.append((jnp.ones(c), jnp.zeros(c)) if layer == "bn" else ())

    def convolve(a, weights, layer):
        stride, pad = stride_of(layer), layer[3]
        if jax.default_backend() == "cpu":
            return images.convolve(a, weights, stride, pad, scanned=scanned)
        window = (stride,) * 2, [(pad, pad)] * 2
        options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
        return jax.lax.conv_general_dilated(
            a, weights, *window, feature_group_count=groups_of(layer), **options
        )

    def loss(params, a, t):
        a, params = jax.tree.map(lambda v: v.astype(dtype), (a, params))
        for layer, p in zip(layers, params, strict=True):
            if layer[0] == "conv":
                a = convolve(a, p[0], layer) + p[1]
            elif layer[0] in sequence_layers.KINDS:
                a = sequence_layers.in_jax(layer, p, a)
            elif layer == "rows":
                a = a.reshape(*a.shape[:2], -1)
            elif layer == "mean":
                a = a.mean(1)
            elif layer[0] == "dense":
                a = a.reshape(batch, -1) @ p[0] + p[1]
            elif layer == "bn":
                axes = tuple(range(a.ndim - 1))
                a = (a - a.mean(axes)) * jax.lax.rsqrt(a.var(axes) + 1e-5) * p[0] + p[1]
            elif layer == "fork":
                fork = a
            elif layer == "join":
                a = a + fork
            elif layer == "pool":
                a = a[:, : a.shape[1] // 2 * 2, : a.shape[2] // 2 * 2]
                a = a.reshape(batch, a.shape[1] // 2, 2, a.shape[2] // 2, 2, -1).max((2, 4))
            else:
                a = jnp.tanh(a) if layer == "tanh" else jax.nn.relu(a)
        return -jnp.take_along_axis(jax.nn.log_softmax(jnp.float32(a)), t[:, None], 1).mean()

    def adamw(state, i, xs, ys):
        return jax_adamw(state, jax.grad(loss)(state[0], xs[i], ys[i]))

    def sgd(state, i, xs, ys):
        p, v = state
        v = jax.tree.map(lambda v, g: 0.9 * v + g, v, jax.grad(loss)(p, xs[i], ys[i]))
        return jax.tree.map(lambda p, v: p - 0.01 * v, p, v), v

    step = sgd if solver == "sgd" else adamw
    one = jax.jit(step, donate_argnums=0)
    many = jax.jit(
        lambda s, o, xs, ys: jax.lax.scan(lambda s, i: (step(s, i, xs, ys), None), s, o)[0],
        donate_argnums=0,
    )
    xs, ys, state = jnp.asarray(x), jnp.asarray(y), (params, jax.tree.map(jnp.zeros_like, params))
    if solver == "adamw":
        state += (jax.tree.map(jnp.zeros_like, params), jnp.float32(0))

    def run(order):
        nonlocal state
        if scanned:
            state = many(state, order, xs, ys)
        else:
            for i in order:
                state = one(state, i, xs, ys)
        jax.block_until_ready(state)

    return run


PEERS = {
    "torch": lambda *a, **k: torch_step(*a, False, **k),
    "torch-compile": lambda *a, **k: torch_step(*a, True, **k),
    "jax": lambda *a, **k: jax_step(*a, False, **k),
    "jax-scan": lambda *a, **k: jax_step(*a, True, **k),
}
AUTOCAST = {name: functools.partial(PEERS[name], mixed=True) for name in ("torch", "torch-compile")}
