"""The table of op cases on OpenCL and CUDA."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gpus import CUDA, OPENCL, like_a_large_gpu, open_gpu, poisoned, rounded
from op_cases import CASES, TOLERANCE, conv_case, matmul_case, one_of_each_kind, over
from support import ROOT, assert_close, compute, first_on_path

from mokosh import kernels as ops
from mokosh.engine import Array, Graph, NumpyDevice, OpenCLDevice, gradients
from mokosh.engine.device import PRECISIONS
from mokosh.engine.gpu import cuda
from mokosh.engine.gpu.cuda_compiler import CompileError, Nvrtc, parameter_sizes
from mokosh.engine.gpu.launches.chains import chained
from mokosh.engine.gpu.launches.merging import merge
from mokosh.engine.gpu.source import GpuTarget, Routine
from mokosh.engine.graph.fusion import optimize
from mokosh.kernels.rewrites.bfloat16 import in_bfloat16

PRODUCTS = [case for case in CASES if case.name.startswith(("matmul", "conv", "dense"))]
LIGHT = [case for case in CASES if sum(map(np.prod, case.shapes)) < 50_000]
PARTS = 8  # of the table, so that workers can share out its compiling


def check_parity(case, dtype, device):
    inputs = case.inputs(dtype)
    expected = compute(case.everything, *inputs, device=NumpyDevice(numba=False))
    actual = compute(case.everything, *inputs, device=poisoned(device))
    for got, wanted in zip(actual, expected, strict=True):
        assert got.dtype == wanted.dtype
        assert_close(got, wanted, TOLERANCE[dtype])


def cases_by_device():
    """A second runtime on the CPU only adds another compiler, so its cases are slow."""
    for name in [*OPENCL, *CUDA]:
        spare = name in OPENCL[1:] and "no GPU" in OpenCLDevice(index=OPENCL.index(name)).describe()
        for case in CASES:
            marks = [pytest.mark.slow] if spare else []
            yield pytest.param(name, case, id=f"{name}-{case.name}", marks=marks)


@pytest.mark.sampled(17)
@pytest.mark.parametrize(("name", "case"), list(cases_by_device()))
def test_every_case_matches_the_reference(name, case):
    check_parity(case, "float32", like_a_large_gpu(open_gpu(name)))


@pytest.mark.slow
@over(one_of_each_kind(LIGHT))
def test_float64(case, gpu):
    device = gpu()
    if not device.has_float64:
        pytest.skip("needs a GPU that has float64")
    check_parity(case, "float64", device)


@pytest.mark.sampled(9)
@over(LIGHT[::4])
def test_the_cuda_source_in_float32(case, cuda_gpu):
    check_parity(case, "float32", cuda_gpu())


def routines(case, target):
    with Graph() as graph:
        outputs = case.everything(*map(Array, case.inputs("float32")))
    fused = optimize(graph.ops, {x.storage for x in outputs})
    if target.tensor_cores and not target.tf32:
        fused = in_bfloat16(fused, {x.storage for x in outputs})
    return merge(chained([x for op in fused for x in op.gpu(target)], target), target)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [75, 80, 90])
@pytest.mark.parametrize("part", range(PARTS))
def test_nvrtc_compiles_every_kernel(architecture, part):
    pytest.importorskip("cuda.bindings")
    units = {75: 40, 80: 108, 90: 132}[architecture]
    target = GpuTarget(units=units, local_bytes=48896, wide_launches=True, shuffles=True)
    if architecture >= cuda.BFLOAT16_SINCE:
        target = replace(target, pipeline_bytes={80: 166912, 90: 232448}[architecture])
    found = [x for case in CASES[part::PARTS] for x in routines(case, target)]
    if architecture >= cuda.BFLOAT16_SINCE:
        mixed = replace(target, tensor_cores=True)
        found += [x for case in PRODUCTS[part::PARTS] for x in routines(case, mixed)]
    if architecture == cuda.BFLOAT16_SINCE:
        tf32 = replace(mixed, tf32=True)
        found += [x for case in PRODUCTS[part::PARTS] for x in routines(case, tf32)]
    texts = {routine.name: routine.text for routine in found}
    cubin = Nvrtc().compile(cuda.HEAD + "".join(texts.values()), architecture, cuda.OPTIONS)
    assert parameter_sizes(cubin) == {routine.name: [8] * len(routine.arrays) for routine in found}


def hungriest(target):
    """The kernels that need the most registers: every large tile, and the widest heads."""
    a, heads = Array.zeros((4096, 4096)), [Array.zeros((8, 1024, n)) for n in (64, 128)]
    with Graph() as graph:
        outputs = [a @ a]
        for x in heads:
            y = ops.scaled_dot_product_attention(x, x, x, causal=True)
            outputs += gradients(ops.sum(y * y), [x])
    alive = {x.storage for x in outputs}
    fused = optimize(graph.ops, alive)
    if target.tensor_cores and not target.tf32:
        fused = in_bfloat16(fused, alive)
    target = replace(target, choose=lambda variants: [x for each in variants for x in each()])
    kernels = [x for op in fused for x in op.gpu(target) if not x.light]
    return [Routine(x) for x in kernels if x.name.startswith("matmul") or not target.tf32]


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_hungriest_kernels_keep_all_in_registers(precision):
    pytest.importorskip("cuda.bindings")
    forms = {"tensor_cores": precision != "float32", "tf32": precision == "tf32"}
    found = hungriest(GpuTarget(units=132, local_bytes=48896, pipeline_bytes=232448, **forms))
    strict = [*cuda.OPTIONS, "--ptxas-options=-warn-lmem-usage", "--ptxas-options=-Werror"]
    Nvrtc().compile(cuda.HEAD + "".join(x.text for x in found), 90, strict)
    starved = cuda.HEAD.replace("__launch_bounds__(n)", "__maxnreg__(32)")
    with pytest.raises(CompileError, match="Local memory used"):
        Nvrtc().compile(starved + found[0].text, 90, strict)


@pytest.mark.slow
@over(
    [
        *(
            matmul_case(*shape, *map(bool, flips))
            for shape in [(40, 72, 96), (37, 18, 203)]
            for flips in np.ndindex(2, 2)
        ),
        matmul_case(300, 260, 40),
        matmul_case(16, 8, 9000),
        conv_case((3, 9, 8, 8), (3, 3), 16, 1, 1),
        conv_case((2, 11, 7, 9), (2, 3), 10, 2, 1),
    ]
)
def test_mixed_precision_rounds_the_operands_to_bfloat16_and_nothing_else(case, mixed_gpu):
    device, inputs = mixed_gpu, case.inputs("float32")
    expected = case.expected(*map(rounded, inputs))
    assert_close(compute(case.function, *inputs, device=device), expected, 1e-5)
    exact = compute(case.everything, *inputs, device=NumpyDevice(numba=False))
    for got, wanted in zip(compute(case.everything, *inputs, device=device), exact, strict=True):
        assert_close(got, wanted, 2**-7)


@pytest.mark.slow
@over([matmul_case(200, 136, 300), conv_case((4, 12, 12, 8), (3, 3), 24, 1, 1)])
def test_every_variant_that_tuning_may_choose_gives_the_same_bits(case, gpu):
    device, offered, results = like_a_large_gpu(gpu()), [], []
    while len(results) < max(offered, default=1):

        def choose(variants):
            offered.append(len(variants))
            return variants[len(results) % len(variants)]()

        device.target = replace(device.target, choose=choose)
        values = compute(case.everything, *case.inputs("float32"), device=device)
        results.append(b"".join(x.tobytes() for x in values))
    assert len(results) > 1 and len(set(results)) == 1


def test_indices_are_64_bits_wide_where_they_must_be():
    def widths(rows):
        with Graph() as graph:
            Array.zeros((rows, 1024), "u1") + 1
        return merge(graph.ops[0].gpu(GpuTarget()), GpuTarget())[0].text

    assert "typedef u32 idx" in widths(2**21 - 1) and "typedef u64 idx" in widths(2**21)


def under_oclgrind(*args, flags):
    if not shutil.which("oclgrind"):
        pytest.skip("needs Debian's oclgrind")
    script = [sys.executable, Path(__file__).with_name("oclgrind_cases.py"), *args]
    done = subprocess.run(
        ["oclgrind", *flags, "--log", "log.txt", *script],
        env={**os.environ, "PYTHONPATH": first_on_path(ROOT / "tests")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr  # it is 0 after errors too: only the log tells
    return done.stdout, Path("log.txt").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("units", "limit"), [("132", []), ("2", ["--max-wgsize", "64"])])
def test_oclgrind_finds_nothing(units, limit):
    kinds, log = under_oclgrind(units, flags=["--data-races", "--uniform-writes", *limit])
    assert log == ""
    everything = (
        "map take tally scatter_add join transpose sum max min matmul pool unpool conv "
        "conv_by_input conv_by_weights depthwise depthwise_by_input depthwise_by_weights "
        "attention attention_by_keys attention_by_queries"
    )
    assert set(kinds.split()) == set(everything.split())


@pytest.mark.slow
def test_oclgrind_finds_no_race_between_the_groups_of_a_chain_or_a_scan():
    names, log = under_oclgrind("chains", flags=["--data-races", "--uniform-writes"])
    assert log == "" and "_then_pool_" in names and "scan_4" in names


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "report"), [("race", "data race"), ("overrun", "Invalid write")])
def test_oclgrind_catches_a_faulty_kernel(fault, report):
    assert report in under_oclgrind("faulty", fault, flags=["--data-races"])[1]
