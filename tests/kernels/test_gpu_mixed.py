"""Mixed precision on CUDA: what is stored in bfloat16, and the products' pipelines of copies."""

import re
from dataclasses import replace

import numpy as np
import pytest
from gpus import halved, poisoned, rounded
from op_cases import conv_case, matmul_case, over
from support import assert_close, compute

from mokosh import kernels as ops
from mokosh.engine import Array, Graph, NumpyDevice, Plan, gradients
from mokosh.engine.gpu.source import GpuTarget, Routine
from mokosh.engine.graph.fusion import optimize
from mokosh.kernels.gpu.bfloat16 import is_bfloat16
from mokosh.kernels.rewrites import bfloat16 as planner
from mokosh.loaders import Dataset, FullBatchLoader
from mokosh.units import BatchNorm, Conv2d, Dense, MaxPool, ReLU, Trainer


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def whole_numbers(*shapes):
    """Their products are exact in any order, so a rounding after them can be foretold."""
    rng = np.random.default_rng(0)
    return [rng.integers(-15, 16, shape).astype(np.float32) for shape in shapes]


def centred(h):
    return h - h.mean(0)


X, W, V = (16, 24), (24, 32), (32, 8)
H = 16 * 32
PLANS = {
    "read by a product alone": (lambda x, w, v: [np.exp(x) @ w], [16 * 24]),
    "between products": (lambda x, w, v: [centred(x @ w) @ v], [H, H]),
    "kept": (lambda x, w, v: [h := x @ w, h @ v], []),
    "on the way to no product": (lambda x, w, v: [centred(x @ w)], []),
    "raw data": (lambda x, w, v: [centred(np.exp(x)) @ w], [16 * 24]),
    "a stream that began in float32": (lambda x, w, v: [centred(x @ w[:, :24] + x) @ w], [16 * 24]),
    "under a softmax": (lambda x, w, v: [ops.softmax(x @ w) @ v], [H]),
    "tested for equality": (lambda x, w, v: [((h := x @ w) * (h == h.sum(0))) @ v], [H]),
    "read by another kind of op": (lambda x, w, v: [(h := x @ w) @ v, np.sort(h)], []),
    "read by a thin product": (lambda x, w, v: [(x @ w) @ v[:, :3]], []),
    "of an odd width": (lambda x, w, v: [(x @ w[:, :31]) @ v[:31]], []),
    "float64": (lambda x, w, v: [(x.astype(float) @ w) @ v], []),
}


@pytest.mark.parametrize("name", PLANS)
def test_what_is_stored_in_bfloat16(name):
    function, sizes = PLANS[name]
    assert halved(function, X, W, V) == sizes


def test_only_a_large_product_gets_copies_of_its_operands_and_its_gradients_share_them():
    def step(x, w):
        return gradients(ops.sum(np.tanh(x @ w)), [x, w])

    assert halved(step, (64, 512), (512, 1024)) == [64 * 1024]
    assert halved(step, (2048, 512), (512, 1024)) == [512 * 1024, 2048 * 512, 2048 * 1024]


@pytest.mark.parametrize("width", [32, pytest.param(18, marks=pytest.mark.slow)])
def test_an_activation_is_rounded_once_and_its_sum_is_not(mixed_gpu, width):
    x, w, v = whole_numbers((32, 40), (40, width), (width, 24))
    h = rounded(x @ w)
    assert (h != x @ w).any()
    found = compute(
        lambda x, w, v: [(h := x @ w).sum(0), centred(h) @ v], x, w, v, device=mixed_gpu
    )
    assert (found[0] == h.sum(0)).all()
    assert_close(found[1], rounded(centred(h)) @ v, 1e-6)


def test_a_copy_of_weights_follows_their_changes(mixed_gpu, monkeypatch):
    monkeypatch.setattr(planner, "LEAST_WORK", 0)
    monkeypatch.setattr(planner, "LEAST_FETCHES", 0)
    x, w = map(Array, normal((16, 24), (24, 16)))
    with Graph() as graph:
        before = x @ w
        ops.assign(w, w * 3)
        after = x @ w
    plan = Plan(graph, mixed_gpu, keep=[before, after])
    assert any(is_bfloat16(array) for launch in plan.launches for array in launch.arrays)
    for start in normal(w.shape, w.shape):
        w.mem = start
        plan.run()
        assert (w.mem == start * 3).all()
        assert_close(before.mem, rounded(x.mem) @ rounded(start), 1e-6)
        assert_close(after.mem, rounded(x.mem) @ rounded(start * 3), 1e-6)


def test_how_an_operand_is_stored_changes_no_order_of_sums():
    """A batch that is streamed comes in float32, and one that is gathered there in bfloat16."""
    target = GpuTarget(units=132, tensor_cores=True, local_bytes=48896, pipeline_bytes=232448)

    def parts(m, n, depth, arrive):
        with Graph() as graph:
            y = arrive(Array.zeros((m, depth))) @ Array.zeros((depth, n))
        product = planner.in_bfloat16(optimize(graph.ops, {y.storage}), {y.storage})[-1]
        return [kernel.name for kernel in product.gpu(target)[1:]]

    sizes = 8 * np.exp(np.random.default_rng(0).uniform(0, [4.5, 4.5, 7], (40, 3))).astype(int)
    found = [parts(*size, lambda x: x) for size in sizes]
    assert any(found) and found == [parts(*size, np.tanh) for size in sizes]


def with_each_tile(device, function, *inputs):
    """The result, and the product's kernel, for each variant that tuning may choose."""
    found, count = [], 1
    while len(found) < count:
        kernels = []

        def choose(variants, kernels=kernels):
            nonlocal count
            count = max(count, len(variants))
            kernels += variants[len(found) % len(variants)]()
            return kernels

        device.target = replace(device.target, choose=choose)
        found.append((compute(function, *inputs, device=device), kernels[0]))
    return found


@pytest.mark.slow
@over(
    [
        *(matmul_case(40, 72, 200, *map(bool, flips)) for flips in np.ndindex(2, 2)),
        matmul_case(38, 18, 204),
        matmul_case(16, 8, 9000),
        conv_case((3, 9, 8, 8), (3, 3), 16, 1, 1),
        conv_case((2, 11, 7, 6), (2, 3), 10, 2, 1),
    ]
)
def test_products_load_bfloat16_as_such(case, mixed_gpu):
    inputs = case.inputs("float32")
    with Graph() as graph:
        output = case.function(*(Array(x) * 3 for x in inputs))
    plan = Plan(graph, mixed_gpu, keep=[output])
    halves = {x.storage for launch in plan.launches for x in launch.arrays if is_bfloat16(x)}
    assert sorted(x.nbytes for x in halves) == sorted(x.nbytes // 2 for x in inputs)
    plan.run()
    assert_close(output.mem, case.expected(*(rounded(x * 3) for x in inputs)), 1e-5)


@pytest.mark.slow
def test_large_tiles_ask_for_more_shared_memory_and_give_the_same_bits(mixed_gpu):
    mixed_gpu.target = replace(mixed_gpu.target, units=1)
    a, b = normal((250, 200), (200, 248))
    found = with_each_tile(mixed_gpu, lambda a, b: (a * 3) @ (b * 3), a, b)
    assert len(found) > 1 and len({values.tobytes() for values, _ in found}) == 1
    assert max(kernel.dynamic_bytes for _, kernel in found) > 48 * 1024
    assert_close(found[0][0], rounded(a * 3) @ rounded(b * 3), 1e-5)


def test_a_shallow_product_takes_only_the_stages_that_it_fills():
    target = GpuTarget(units=132, tensor_cores=True, local_bytes=48896, pipeline_bytes=232448)
    with Graph() as graph:
        Array.zeros((100_000, 16)) @ Array.zeros((16, 32))
    (kernel,) = graph.ops[-1].gpu(target)
    stage = int(re.search(r"turn \* (\d+)", Routine(kernel).text)[1])
    assert kernel.local_bytes == stage


@pytest.mark.sampled(3)
@over(
    [
        matmul_case(37, 70, 203, False, True),
        matmul_case(130, 132, 120, True, False),
        conv_case((4, 12, 12, 16), (3, 3), 24, 1, 1),
    ]
)
def test_float32_has_the_same_bits_through_a_pipeline_as_through_registers(case, cuda_gpu):
    device, inputs = poisoned(cuda_gpu()), case.inputs("float32")
    if not device.target.pipeline_bytes:
        pytest.skip("needs a GPU with cp.async")
    device.target = replace(device.target, units=2)
    found = with_each_tile(device, case.function, *inputs)
    pipelined = ["start_copy" in Routine(kernel).text for _, kernel in found]
    assert pipelined[0] and not pipelined[-1]
    assert len({values.tobytes() for values, _ in found}) == 1
    assert_close(found[0][0], case.expected(*(x.astype(float) for x in inputs)), 1e-5)


def test_sm_75_has_no_pipeline(stand_in, cuda_gpu):
    stand_in.configure(architecture=75)
    a, b = normal((37, 203), (203, 70))
    for values, kernel in with_each_tile(cuda_gpu(), np.matmul, a, b)[:1]:
        assert "start_copy" not in Routine(kernel).text
        assert_close(values, a.astype(float) @ b, 1e-5)


FAULTS = {
    "no wait": (r"wait_for_copies<\d>\(\);", ""),
    "a wait for one batch too few": (r"copies<(\d)>", r"copies<\1 + 1>"),
    "no barrier": (r"LOCAL_BARRIER;", "__syncwarp();"),
}


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "mixed"])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_stand_in_notices_a_faulty_pipeline(fault, precision, stand_in, cuda_gpu):
    def choose(variants):
        kernels = variants[0]()
        kernels[0].lines = [re.sub(*FAULTS[fault], line) for line in kernels[0].lines]
        return kernels

    device, (a, b) = cuda_gpu(precision=precision), whole_numbers((64, 256), (256, 64))
    device.target = replace(device.target, units=1)
    assert (compute(np.matmul, a, b, device=device) == a @ b).all()
    device.target = replace(device.target, choose=choose)
    assert (compute(np.matmul, a, b, device=device) != a @ b).any()


@pytest.mark.slow
def test_the_gradients_of_a_convolutional_block_are_near_those_in_float32(mixed_gpu):
    def everything(x, first, scale, depthwise, second):
        h = np.tanh(ops.batch_norm(ops.conv2d(x, first, padding=1), scale, scale))
        h = ops.avg_pool(h + ops.conv2d(h, depthwise, padding=1, groups=16), 2)
        y = ops.conv2d(h, second)
        return [y, *gradients(ops.sum(y * y), [first, scale, depthwise, second])]

    inputs = normal((4, 8, 8, 8), (3, 3, 8, 16), (16,), (3, 3, 1, 16), (2, 2, 16, 8))
    assert len(halved(everything, *(x.shape for x in inputs))) >= 6
    exact = compute(everything, *inputs, device=NumpyDevice(numba=False))
    for got, wanted in zip(compute(everything, *inputs, device=mixed_gpu), exact, strict=True):
        assert_close(got, wanted, 2**-6)


@pytest.mark.slow
def test_a_network_learns_as_in_float32(mixed_gpu):
    def losses(device):
        rng, labels = np.random.default_rng(0), np.arange(64) % 8
        x = rng.standard_normal((8, 8, 8, 2))[labels] + rng.standard_normal((64, 8, 8, 2))
        loader = FullBatchLoader(Dataset.from_arrays(x.astype("f4"), labels), 16)
        layers = [[Conv2d(8, 3, padding=1), BatchNorm(), ReLU(), MaxPool(2)] for _ in range(2)]
        trainer = Trainer(loader, [layers, Dense(8)], epochs=4)
        trainer.run(backend=device, save=False)
        return np.array([epoch["train"]["loss"] for epoch in trainer.history])

    found, exact = losses(mixed_gpu), losses(NumpyDevice(threads=1))
    assert found[-1] < 0.9 * found[0]
    np.testing.assert_allclose(found, exact, rtol=0.02)
