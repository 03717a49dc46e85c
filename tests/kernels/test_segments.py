"""Networks that go through their layers a few samples at a time, against the numpy references."""

import os

import numpy as np
import pytest
from support import GuardedDevice, assert_close, batch, compute

from mokosh import kernels as ops
from mokosh.engine import Array, Graph, NumpyDevice, Plan, gradients
from mokosh.engine.cpu import compiler
from mokosh.engine.cpu.target import Target

ACTIVATIONS = [ops.relu, ops.silu, ops.gelu, ops.hardswish, ops.tanh]


@pytest.fixture
def block_bytes(monkeypatch):
    """Sets the size of a block, and lets the smallest arrays have blocks."""
    monkeypatch.setattr("mokosh.kernels.blocking.segments.LEAST_BYTES", 1)
    monkeypatch.setattr("mokosh.kernels.ops.normalization.LEAST_PIXELS", 8)
    monkeypatch.setattr("mokosh.kernels.ops.normalization.BAND_PIXELS", 8)
    monkeypatch.setattr("mokosh.engine.cpu.target.LEAST_CYCLES_PER_PIECE", 20)
    return lambda size: monkeypatch.setattr("mokosh.kernels.blocking.segments.BLOCK_BYTES", size)


class Network:
    """Seeded layers, whose step moves each weight in place as a solver does."""

    def __init__(self, seed, dtype):
        self.rng, self.dtype, self.weights = np.random.default_rng(seed), dtype, []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def weight(self, *shape):
        scale = np.prod(shape[:-1]) ** -0.5
        self.weights.append(Array((self.rng.standard_normal(shape) * scale).astype(self.dtype)))
        return self.weights[-1]

    def conv(self, x, filters, size, stride=1, groups=1):
        rank = x.ndim - 2
        weights = self.weight(*[size] * rank, x.shape[-1] // groups, filters)
        convolve = ops.conv2d if rank == 2 else ops.conv1d
        return convolve(x, weights, stride, "same", groups=groups, dilation=self.pick(1, 1, 2))

    def norm(self, x):
        scale, shift = self.weight(x.shape[-1]), self.weight(x.shape[-1])
        kind = self.pick("batch", "batch", "batch", "group", "none")
        if kind == "none":
            return x * scale + shift
        return (
            ops.batch_norm(x, scale, shift)
            if kind == "batch"
            else ops.group_norm(x, 1, scale, shift)
        )

    def layer(self, x):
        channels, kind = x.shape[-1], self.pick("plain", "point", "point", "depth", "depth", "pool")
        if kind == "pool" and x.ndim == 4:
            return self.pick(ops.max_pool, ops.avg_pool)(x, 3, self.pick(1, 2), 1)
        if kind == "depth":
            y = self.conv(x, channels, self.pick(2, 3, 3, 5), self.pick(1, 2), channels)
        else:
            y = self.conv(x, self.pick(channels, 5, 16, 19), 1 if kind == "point" else 3)
        y = self.norm(y)
        if y.shape == x.shape and self.pick(True, False):
            y = y + x
        if self.pick(True, False, False, False):
            y = y * ops.sigmoid(ops.mean(y, range(1, y.ndim - 1), keepdims=True))
        return self.pick(*ACTIVATIONS)(y)

    def step(self):
        count, sides = self.pick(6, 12), self.pick((8, 6), (12, 7), (5, 9), (24,))
        values = self.rng.standard_normal((count, *sides, self.pick(3, 8, 18))).astype(self.dtype)
        self.live = self.pick(count, count - 1)
        x = batch(values, self.live)
        for _ in range(3):
            x = self.layer(x)
        return self.descend(x)

    def descend(self, x):
        loss = ops.mean(x * x + x)
        for weight, gradient in zip(self.weights, gradients(loss, self.weights), strict=True):
            ops.assign(weight, weight - gradient * 0.5)
        return loss

    def mobile(self):
        x = Array(self.rng.standard_normal((6, 8, 6, 8)).astype(self.dtype))
        for filters, size, groups in [(32, 1, 1), (32, 3, 32), (8, 1, 1)]:
            x = self.conv(x, filters, size, groups=groups)
            x = ops.silu(ops.batch_norm(x, self.weight(filters), self.weight(filters)))
        return self.descend(x)


def trained(seed, dtype, device, step=Network.step):
    network = Network(seed, dtype)
    with Graph() as graph:
        loss = step(network)
    plan = Plan(graph, device, keep=[loss])
    plan.run(2)
    if isinstance(device, GuardedDevice):
        device.check()
    return np.concatenate([x.mem.ravel() for x in (loss, *network.weights)]), plan


@pytest.mark.sampled(12)
@pytest.mark.parametrize("seed", range(int(os.environ.get("MOKOSH_PROGRAMS", 24))))
def test_random_networks_train_as_the_references_do(block_bytes, seed):
    block_bytes([1024, 8192, 20_000][seed % 3])
    isa = ["avx512", "avx2", "neon", "avx512"][seed % 4]
    device = GuardedDevice(threads=[2, 1, 3, 2, 2][seed % 5], isa=isa)
    expected, _ = trained(seed, np.float64, NumpyDevice(numba=False))
    assert_close(trained(seed, np.float64, device)[0], expected, 1e-9)


def test_activations_are_never_stored_and_depthwise_takes_one_pass_back(block_bytes):
    block_bytes(2048)
    expected, _ = trained(0, np.float32, NumpyDevice(numba=False), Network.mobile)
    actual, plan = trained(0, np.float32, NumpyDevice(threads=2), Network.mobile)
    assert_close(actual, expected, 2e-5)
    assert any("blocks_of_depthwise_by_input_and_weights" in x.name for x in plan.launches)
    wide = {
        x.storage for launch in plan.launches for x in launch.arrays if x.size == 6 * 8 * 6 * 32
    }
    assert len(wide) == 4  # the outputs of two convolutions, and the gradients by those


def test_the_bits_do_not_depend_on_how_many_threads_run_the_pieces(block_bytes):
    block_bytes(2048)
    alone = NumpyDevice(threads=2)
    alone.workers = 1
    first, second = (
        trained(0, np.float32, x, Network.mobile)[0] for x in (alone, NumpyDevice(threads=2))
    )
    assert first.tobytes() == second.tobytes()


def test_an_activation_is_kept_if_its_input_has_changed(block_bytes):
    block_bytes(2048)

    def step(x, w):
        hidden = ops.silu(x)
        total = ops.sum(ops.conv2d(hidden, w), (0, 1, 2))
        ops.assign(x, x + total)
        return ops.conv2d(hidden * x, w)

    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((4, 6, 6, 5)), rng.standard_normal((1, 1, 5, 5))
    expected = compute(step, x.copy(), w, device=NumpyDevice(numba=False))
    assert_close(compute(step, x.copy(), w, device=GuardedDevice(threads=2)), expected, 1e-12)


@pytest.mark.parametrize("shape", [(3, 24, 20, 5), (4, 700, 3)])
def test_batch_norm_of_bands_keeps_a_small_variance_beside_a_large_mean(shape):
    x = (np.random.default_rng(0).standard_normal(shape) + 3000).astype(np.float32)
    x[-1] = 1e6  # padding
    ones, axes = np.ones(shape[-1], np.float32), tuple(range(len(shape) - 1))
    running = Array(0 * ones), Array(ones)
    compute(
        lambda *all: ops.batch_norm(*all, running, momentum=1), batch(x, len(x) - 1), ones, ones
    )
    assert_close(running[0].mem, x[:-1].mean(axes, np.float64), 2e-7)
    assert_close(running[1].mem, x[:-1].var(axes, np.float64, ddof=1), 2e-6)


@pytest.mark.slow
def test_the_kernels_of_blocks_compile_for_arm(block_bytes, monkeypatch):
    block_bytes(2048)
    arm, codes = Target("neon", "aarch64-unknown-linux-gnu", "neoverse-n1", ""), []

    def compile_both(text, name, *where):
        codes.append(compiler.assembly(text, arm))
        return compiler.function_of(text, name, *where)

    for module in ("device", "blocked"):
        monkeypatch.setattr(f"mokosh.engine.cpu.{module}.function_of", compile_both)
    trained(0, np.float32, NumpyDevice(threads=2, isa="neon"), Network.mobile)
    assert any("blocks_of" in code for code in codes)
    assert any("fmla" in code and "prfm" in code for code in codes)


@pytest.mark.sampled(10)
@pytest.mark.parametrize("seed", range(int(os.environ.get("MOKOSH_PROGRAMS", 30))))
def test_depthwise_by_rows_with_any_geometry(block_bytes, seed):
    block_bytes(1)
    rng = np.random.default_rng(seed)
    size, stride, dilation = (rng.integers(1, most + 1, 2).tolist() for most in (5, 2, 3))
    padding, channels = rng.integers(0, 6, (2, 2)).tolist(), int(rng.integers(2, 36))
    reach = (np.array(size) - 1) * dilation + 1
    sides = np.maximum(reach - np.sum(padding, 1), 1) + rng.integers(0, 12, 2)
    inputs = (
        rng.standard_normal((seed % 3 + 1, *sides, channels)),
        rng.standard_normal((*size, 1, channels)),
    )

    def step(x, w):
        y = ops.conv2d(ops.silu(x), w, stride, padding, dilation=dilation, groups=channels)
        return y, *gradients(ops.sum(y * y), [x, w])

    device = GuardedDevice(threads=1 + seed % 4, isa=["avx512", "avx2", "neon"][seed // 3 % 3])
    expected = compute(step, *inputs, device=NumpyDevice(numba=False))
    for got, wanted in zip(compute(step, *inputs, device=device), expected, strict=True):
        assert_close(got, wanted, 1e-12)
