"""Cases in which a GPU's groups take their own rows through several kernels, or must not."""

from dataclasses import replace

import numpy as np
from op_cases import Case
from support import assert_close

from mokosh import kernels as ops
from mokosh.engine import Array, Graph, NumpyDevice, Plan


def with_small_groups(device, threads=32):
    """So that small arrays take many groups."""
    device.target = replace(device.target, threads=threads, units=20)
    return device


def planned(case, device):
    """The outputs and gradients, and the names of the launches."""
    with Graph() as graph:
        outputs = case.everything(*map(Array, case.inputs("float32")))
    plan = Plan(graph, device, keep=outputs)
    plan.run()
    return [x.mem.copy() for x in outputs], plan.launches


def checked(case, device):
    values, launches = planned(case, device)
    for got, wanted in zip(values, planned(case, NumpyDevice(numba=False))[0], strict=True):
        assert_close(got, wanted, 2e-5)
    return values, launches


def pooled(name, pool, shape):
    def function(x, scale, shift):
        return pool(ops.relu(ops.batch_norm(x, scale, shift)))

    return Case(name, function, (shape, shape[-1:], shape[-1:]))


def mixing(name, mix):
    """Rows are normalised, and then perhaps read by those of other groups."""

    def function(x):
        y = ops.softmax(x)
        return mix(y) * ops.sum(y * x, 1, keepdims=True) + y

    return Case(name, function, ((60, 60),))


CHAINS = [
    pooled("tiling-pool", lambda x: ops.max_pool(x, 2), (8, 8, 8, 8)),
    pooled("overlapping-pool", lambda x: ops.max_pool(x, 3, 2, 1), (12, 7, 7, 8)),
    pooled("pool-with-a-rest", lambda x: ops.avg_pool(x, 2), (12, 9, 6, 6)),
    Case("layer-norm", ops.layer_norm, ((6, 10, 40), (40,), (40,))),
    Case("softmax-of-odd-rows", ops.softmax, ((35, 67),)),
    mixing("flipped", np.flipud),
    mixing("transposed", np.transpose),
    mixing("rolled", lambda y: np.roll(y, 1, 0)),
]


def recurrent(name, rows, width, mix=np.sin, *, reverse=False):
    def function(x, w, b):
        def step(state, x):
            h, c = state
            first, second = np.split(h @ w / 4 + b, 2, axis=1)
            c = c * ops.sigmoid(second) + np.tanh(first + x)
            return (np.tanh(c) + mix(h) / 4, c), h

        return ops.scan(step, (x[0], x[1]), x, reverse=reverse)[1]

    return Case(name, function, ((4, rows, width), (width, 2 * width), (2 * width,)))


def joining(x, w, scale):
    """The product's rows are put together in the step, and it has sums along each."""

    def step(h, x):
        h = np.tanh(ops.layer_norm(np.concatenate([x, h], 1) @ w, scale))
        return h, h

    return ops.scan(step, x[0], x)[1]


BY_ROWS = [
    recurrent("gates", 6, 16),
    recurrent("odd-sizes-backwards", 5, 7, reverse=True),
    recurrent("several-rows-a-group", 120, 12),
    recurrent("more-columns-than-threads", 3, 70),
    Case("joined-and-normalised", joining, ((4, 6, 24), (48, 24), (24,))),
]
IN_ONE_GROUP = [
    recurrent("one-row", 1, 12),
    recurrent("mean-of-rows", 8, 8, lambda h: h.mean(0)),
    recurrent("flipped-rows", 8, 8, np.flipud),
    recurrent("transposed-rows", 8, 8, np.transpose),
]
