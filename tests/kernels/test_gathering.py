"""A gather of pinned rows that runs inside the product which reads them."""

import numpy as np
import pytest
from support import GuardedDevice, assert_close

from mokosh import kernels as ops
from mokosh.engine import Array, Graph, Plan


def run(emit, device):
    with Graph() as graph:
        outputs = emit()
    plan = Plan(graph, device, keep=outputs)
    plan.run()
    device.check()
    return [x.mem for x in outputs], any(x.name.startswith("take_matmul") for x in plan.launches)


def pinned(values):
    array = Array(values)
    array.storage.pinned = True
    return array


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", range(40))
def test_any_shape_type_and_cut(seed):
    rng = np.random.default_rng(seed)
    m, n = rng.choice([3, 29, 60, 131]), rng.choice([2, 10, 37, 100])
    depth, dtype = rng.choice([257, 784, 1100, 4300]), rng.choice(["u1", "f4"])
    data, picks = rng.integers(0, 256, (50, depth)).astype(dtype), rng.integers(-50, 50, m)
    mean, w = rng.random(depth, "f4"), rng.standard_normal((depth, n), "f4")

    def emit():
        x = (ops.cast(ops.take(pinned(data), Array(picks)), "f4") - Array(mean)) * 0.5
        return x, ops.relu(x @ Array(w))

    isa = ["avx512", "avx2", "neon"][seed % 3]
    device = GuardedDevice(threads=int(rng.choice([1, 2, 3])), isa=isa)
    (x, y), fused = run(emit, device)
    (streamed,), _ = run(lambda: [ops.relu(Array(x) @ Array(w))], device)
    assert np.array_equal(y, streamed)
    assert np.array_equal(x, (data[picks] - mean) * np.float32(0.5))
    assert_close(y, np.maximum(x.astype("f8") @ w, 0), 1e-5)
    assert fused or n > 10


DATA = np.random.default_rng(0).standard_normal((50, 96), "f4")
PICKS, W = np.arange(40)[::-1], np.random.default_rng(1).standard_normal((96, 96), "f4")


def read_before(x, picks, w):
    return x.sum(0), x @ w


def added_after(x, picks, w):
    return (x @ w + x,)


def indices_change(x, picks, w):
    picks += 1
    return x @ w, picks


def rows_change(x, picks, w):
    x[0] = 7
    return (x @ w,)


def transposed(x, picks, w):
    return x.T @ w[:40], x @ x.T


@pytest.mark.parametrize("use", [read_before, added_after, indices_change, rows_change, transposed])
def test_other_uses_of_the_rows_or_the_indices(use):
    def emit():
        picks = Array(PICKS)
        return use(ops.take(pinned(DATA), picks), picks, Array(W))

    found, _ = run(emit, GuardedDevice(threads=2))
    for actual, expected in zip(found, use(DATA[PICKS], PICKS.copy(), W), strict=True):
        assert_close(actual, expected, 1e-5)
