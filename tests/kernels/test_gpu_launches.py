"""CUDA's own forms: kernels that share a launch, and TF32 with its pipeline of copies."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from gpus import poisoned
from op_cases import conv_case, matmul_case, over
from support import assert_close, compute

from mokosh import kernels as ops
from mokosh.engine import Array, Graph, NumpyDevice, Plan, open_device
from mokosh.engine.device import PRECISIONS
from mokosh.engine.gpu.calls import Function
from mokosh.engine.gpu.launches.merging import merge
from mokosh.engine.gpu.source import GpuKernel, GpuTarget
from mokosh.engine.workflow.composite import scheduler_of
from mokosh.loaders import Dataset, FullBatchLoader
from mokosh.units import SGD, BatchNorm, Conv2d, Dense, MaxPool, ReLU, Trainer


@pytest.mark.parametrize("wide", [False, True])
def test_merging_keeps_the_order_of_kernels_that_conflict(wide):
    rng, target = np.random.default_rng(0), GpuTarget(wide_launches=wide)
    arrays, shared = [Array.zeros(4) for _ in range(24)], 0
    for _ in range(40):
        kernels = []
        for small, light in rng.random((30, 2)) < [0.4, 0.8]:
            kernel = GpuKernel("k", target.threads, 1 if small else 9, small=small)
            kernel.light = light
            for number, at in enumerate(rng.choice(len(arrays), 3, replace=False)):
                kernel.pointer(arrays[at], write=number == 0)
            kernels.append(kernel)
        routines = merge(kernels, target)
        assert sum(len(routine.stages) for routine in routines) == len(kernels)
        moments = {
            stage: (launch, max(0, at - routine.branches + 1))  # branches run at once
            for launch, routine in enumerate(routines)
            for at, stage in enumerate(routine.stages)
        }
        for first, second in itertools.combinations(kernels, 2):
            assert moments[first] < moments[second] or not first.conflicts(second)
        shared += sum(routine.branches > 1 for routine in routines)
    assert bool(shared) == wide


def test_independent_sums_and_their_second_passes_are_one_launch_again_and_again(cuda_gpu):
    x, y = Array.zeros((9000, 8)), Array.zeros(70_000)
    with Graph() as graph:
        sums = [ops.sum(x, 0), ops.max(y)]
    plan = Plan(graph, poisoned(cuda_gpu()), keep=sums)
    assert len(plan.launches) == 1
    for seed in range(4):
        for array in (x, y):
            array.mem = np.random.default_rng(seed).random(array.shape)
        plan.run()
        assert_close(sums[0].mem, x.mem.sum(0, float), 1e-6)
        assert sums[1].mem == y.mem.max()


@pytest.mark.slow
def test_sharing_launches_changes_no_bit_of_a_network(cuda_gpu):
    def train(wide):
        x = np.random.default_rng(0).standard_normal((64, 14, 14, 1), np.float32)
        loader = FullBatchLoader(Dataset.from_arrays(x, np.arange(64) % 3), 32)
        block = [[Conv2d(8, 3, padding=1), BatchNorm(), ReLU()] for _ in range(2)]
        trainer, device = Trainer(loader, [block, MaxPool(2), Dense(3)], epochs=1), cuda_gpu()
        device.target = replace(device.target, wide_launches=wide)
        results = trainer.run(backend=device, save=False)
        plans = [block.plan for block in scheduler_of(trainer).blocks if block.plan]
        return results["weights_sha256"], max(len(plan.launches) for plan in plans)

    (bits, launches), (apart_bits, apart_launches) = train(True), train(False)
    assert bits == apart_bits and launches < 0.8 * apart_launches


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "mixed"])
def test_small_products_share_a_launch_with_fewer_threads_than_it_has(precision, cuda_gpu):
    def products(*factors):
        found = [a @ b for a, b in zip(factors[::2], factors[1::2], strict=True)]
        return [*found, ops.sum(found[0], 0)]

    rng, device = np.random.default_rng(0), poisoned(cuda_gpu(precision=precision))
    device.target, routines, calls = replace(device.target, units=132), [], device.calls
    device.calls = lambda some: routines.extend(some) or calls(some)
    shapes = [(20, 9), (9, 24), (30, 70), (70, 20), (40, 400), (400, 72)]
    factors = [rng.integers(-4, 5, shape).astype("f4") for shape in shapes]
    found = compute(products, *factors, device=device)
    for at in range(3):
        assert np.array_equal(found[at], factors[2 * at] @ factors[2 * at + 1])
    assert np.array_equal(found[3], found[0].sum(0))
    assert any(stage.threads < x.threads for x in routines for stage in x.stages)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("units", [132, 20])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_step_of_the_benchmarks_vgg_has_at_most_35_launches(precision, units, cuda_gpu):
    def block(filters):
        return [[Conv2d(filters, 3, padding=1), BatchNorm(), ReLU()] for _ in range(2)]

    device = cuda_gpu(precision=precision, tune=False)
    device.target, device._functions = replace(device.target, units=units), {}
    routines = []
    device._compile = lambda new: routines.extend(new) or [Function(x.name, 0, 1024) for x in new]
    x = np.random.default_rng(0).standard_normal((256, 28, 28, 1), np.float32)
    loader = FullBatchLoader(Dataset.from_arrays(x, np.arange(256) % 10), 128, drop_last=True)
    layers = [block(32), MaxPool(2), block(64), MaxPool(2), Dense(128), ReLU(), Dense(10)]
    trainer = Trainer(loader, layers, solver=SGD(0.01, momentum=0.9), epochs=1)
    trainer.prepare(backend=device, save=False)
    plans = [block.plan for block in scheduler_of(trainer).blocks if block.plan]
    assert 25 < max(len(plan.launches) for plan in plans) <= 35
    sums = [x for routine in routines for x in routine.stages if "sum_128x28x28x32" in x.name]
    assert sums and all("__shfl_down_sync" in "".join(x.lines) for x in sums)


def to_tf32(x):
    return ((x.view(np.uint32) + 0x1000) >> 13 << 13).view(np.float32)


@pytest.mark.sampled(20)
@over(
    [
        *(
            matmul_case(*shape, *map(bool, flips))
            for shape in [(40, 72, 196), (37, 18, 203)]
            for flips in [(0, 0), (1, 1)]
        ),
        matmul_case(300, 260, 10),
        matmul_case(16, 8, 9000),
        conv_case((3, 9, 8, 8), (3, 3), 16, 1, 1),
        conv_case((2, 11, 7, 9), (2, 3), 10, 2, 1),
    ]
)
def test_tf32_rounds_the_operands_and_nothing_else(case, cuda_gpu):
    device = poisoned(cuda_gpu(precision="tf32"))
    if device.precision != "tf32":
        pytest.skip("needs a GPU with TF32")
    inputs = case.inputs("float32")
    actual = compute(case.everything, *inputs, device=device)
    exact = compute(case.everything, *inputs, device=NumpyDevice(numba=False))
    for got, wanted in zip(actual, exact, strict=True):
        assert_close(got, wanted, 2**-10)
    rounded = [to_tf32(x).astype(float) for x in inputs]
    assert_close(compute(case.function, *inputs, device=device), case.expected(*rounded), 1e-5)


@pytest.mark.slow
def test_every_tf32_tile_that_tuning_may_choose_gives_the_same_bits(cuda_gpu):
    case, device, offered, results = matmul_case(200, 136, 300), cuda_gpu(precision="tf32"), [], []
    while len(results) < max(offered, default=1):

        def choose(variants):
            offered.append(len(variants))
            return variants[len(results) % len(variants)]()

        device.target = replace(device.target, choose=choose)
        results.append(compute(case.function, *case.inputs("float32"), device=device).tobytes())
    assert len(results) > 1 and len(set(results)) == 1


def test_tf32_says_where_it_does_not_apply(stand_in, caplog):
    assert open_device("cuda", precision="tf32").describe().endswith("TF32")
    stand_in.configure(architecture=75)
    for backend in ("cuda", "numpy"):
        assert open_device(backend, precision="tf32").precision == "float32"
    assert caplog.text.count("TF32 needs CUDA's sm_80") == 2
