"""The OpenCL and CUDA devices: choosing them, compiling for them, and units' own kernels."""

import gc
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from gpus import HAS_NVIDIA_DRIVER, LIBRARIES, STAND_INS, like_a_large_gpu, open_gpu
from op_cases import matmul_case
from support import ROOT, assert_close, compute, first_on_path, mokosh, run_in_loop

from mokosh import kernels as ops
from mokosh.engine import (
    AcceleratedUnit,
    Array,
    CUDADevice,
    DeviceError,
    Graph,
    InputError,
    NumpyDevice,
    OpenCLDevice,
    OpUnit,
    Plan,
    Unit,
    WorkflowError,
    open_device,
)
from mokosh.engine.gpu import cuda, cuda_compiler
from mokosh.engine.sizes import parse_size, size_text
from mokosh.engine.workflow.composite import scheduler_of
from mokosh.loaders import Dataset, FullBatchLoader
from mokosh.units import SGD, BatchNorm, Conv2d, Dense, Dropout, MaxPool, ReLU, Tanh, Trainer


def classifier(samples, layers=None):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 256, (samples, 6, 6, 1), np.uint8)
    loader = FullBatchLoader(
        Dataset.from_arrays(x, x[:, 0, :3, 0].argmax(1)), 16, validation_ratio=0.1
    )
    layers = layers or [Dense(8), Tanh(), Dense(3)]
    return Trainer(loader, layers, solver=SGD(0.02, momentum=0.9), epochs=2)


@pytest.mark.sampled(2)
def test_a_convolutional_network_trains_as_on_the_cpu_and_replay_changes_no_bit(gpu):
    def train(**options):
        layers = [Conv2d(4, 3, padding=1), ReLU(), BatchNorm(), MaxPool(2), Dropout(0.1), Dense(3)]
        trainer = classifier(150, layers)
        return trainer, trainer.run(save=False, **options)

    (ours, results), (cpu, expected) = train(backend=gpu()), train()
    for name, values in cpu.weights().items():
        assert_close(ours.weights()[name], values, 1e-4)
    assert results["epochs"][1]["valid"]["accuracy"] == expected["epochs"][1]["valid"]["accuracy"]
    assert train(backend=gpu(), replay=False)[1]["weights_sha256"] == results["weights_sha256"]
    assert ours.timings()["Conv2d"].seconds > 0


@pytest.mark.slow
def test_nothing_is_copied_between_two_looks(gpu, no_clock):
    def copies(samples):
        device, calls = gpu(), []
        for name in ("upload_all", "download"):
            method = getattr(device, name)
            setattr(device, name, lambda *args, f=method: calls.append(f.__name__) or f(*args))
        classifier(samples).run(backend=device, save=False)
        return calls

    assert copies(800) == copies(3200) != []


def test_small_ops_share_launches(opencl):
    trainer = classifier(150)
    trainer.prepare(backend=opencl(), save=False)
    (step,) = [x.plan for x in scheduler_of(trainer).blocks if x.plan and trainer.loader in x.units]
    others = [x.name for x in step.launches if not x.name.startswith("matmul")]
    assert len(step.ops) > 40 and len(others) <= 3


@pytest.mark.parametrize("name", STAND_INS[:1] or ["none"])
def test_cuda_replays_graphs_of_many_steps(name, stand_in, no_clock):
    x, calls = Array([0.0], "f4"), ["cuLaunchKernel", "cuGraphLaunch"]
    with Graph() as graph:
        x += 1
    plan = Plan(graph, open_gpu(name))
    plan.run(1000)
    before = [stand_in.count(call) for call in calls]
    plan.run(5123)
    launches, graphs = np.subtract([stand_in.count(call) for call in calls], before)
    assert x.mem == 6123 and launches <= 1 and graphs <= 23  # one step may be timed


@pytest.mark.slow
def test_without_float64_training_works_and_float64_is_refused(opencl):
    device = opencl()
    device.has_float64, device._functions = False, {}
    actual, expected = (classifier(3200).run(backend=x, save=False) for x in (device, "numpy"))
    assert actual["epochs"][1]["train"]["samples"] == 2880
    assert_close(*(x["epochs"][1]["train"]["loss"] for x in (actual, expected)), 1e-5)
    with pytest.raises(WorkflowError, match="needs float64, which this device lacks"):
        compute(lambda x: ops.cast(ops.cast(x, "f8") / 3, "f4"), np.ones(3, "f4"), device=device)


def test_groups_shrink_to_what_a_kernel_allows(opencl):
    device, case = opencl(), matmul_case(70, 68, 40)
    device._functions, found = {}, device._function
    device._function = lambda *args: replace(found(*args), most_threads=64)
    with Graph() as graph:
        total = ops.sum(case.function(*map(Array, case.inputs("float32"))), 0)
    plan = Plan(graph, device, keep=[total])
    plan.run()
    assert max(launch.code.group[0] for launch in plan.launches) == 64
    assert_close(total.mem, case.expected(*case.inputs("float64")).sum(0), 1e-5)


@pytest.mark.slow
def test_tuning_is_done_once_and_remembered(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("MOKOSH_CACHE", str(tmp_path))
    case = matmul_case(200, 136, 300)

    def timings():
        device, calls = like_a_large_gpu(gpu(tune=True)), []
        timed = device.timed
        device.timed = lambda launches: calls.append(1) or timed(launches)
        inputs = case.inputs("float32")
        assert_close(compute(case.function, *inputs, device=device), case.expected(*inputs), 1e-5)
        return len(calls)

    assert timings() > 0 and timings() == 0
    (choice,) = (tmp_path / "tuning-v2").iterdir()
    choice.write_bytes(b"damaged")
    assert timings() > 0


CACHING = """
import sys, numpy as np, pyopencl
from mokosh.engine import *
from mokosh import kernels as ops

device, create = OpenCLDevice(), pyopencl.Program.__init__
device.caches_binaries = True

def noting(program, context, *args):
    print("source" if isinstance(args[0], str) else "binary")
    create(program, context, *args)

pyopencl.Program.__init__ = noting
with Graph() as graph:
    y = Array([1, 2], "f4") * 3
Plan(graph, device, keep=[y]).run()
assert y.mem.tolist() == [3, 6]
"""


@pytest.mark.slow
def test_opencl_binaries_are_cached_safely_for_concurrent_processes(opencl, tmp_path):
    def run(_=None):
        env = {**os.environ, "MOKOSH_CACHE": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-c", CACHING], env=env, text=True).split()

    opencl()
    with ThreadPoolExecutor(3) as pool:
        assert ["source"] in list(pool.map(run, range(3)))
    assert run() == ["binary"]
    (binary,) = (tmp_path / "opencl-v1").iterdir()
    binary.write_bytes(binary.read_bytes()[:-9])
    assert run() == ["source"]


@pytest.mark.parametrize("name", STAND_INS[:1] or ["none"])
def test_cubins_are_cached_by_source_and_device(name, stand_in, monkeypatch, tmp_path):
    monkeypatch.setenv("MOKOSH_CACHE", str(tmp_path))
    built, compile = [], cuda_compiler.Compiler.compile
    monkeypatch.setattr(
        cuda_compiler.Compiler, "compile", lambda *a: built.append(a[2]) or compile(*a)
    )
    for architecture, gain in [(90, 2), (90, 2), (90, 3), (75, 3), (75, 3)]:
        stand_in.configure(architecture)
        assert compute(lambda x, n=gain: x * n, np.ones(1, "f4"), device=CUDADevice()) == gain
    assert built == [90, 90, 75]


class Own(AcceleratedUnit):
    reads, writes = ("x",), ("y",)
    source = """
    /* KERNEL int commented_out(int x) */
    #ifdef __OPENCL_VERSION__
    #define WIDE long
    #else
    #define WIDE long long
    #endif
    KERNEL void blend(GLOBAL const float *x, char small, GLOBAL float *y, WIDE wide,
                    int n, float f) {
        float quarter = wide / 4398046511104.0f;
        if (GLOBAL_ID(0) < n) y[GLOBAL_ID(0)] += x[GLOBAL_ID(0)] * GAIN + small + quarter + f;
    }
    """

    def __init__(self, **attributes):
        self.x, self.y = Array(np.arange(300), "f4"), Array.zeros(300)
        self.args = lambda: (self.x, np.int8(-3), self.y, np.int64(2**40), 300, 0.5)
        self.geometry, self.kernel_name = {}, None
        vars(self).update(attributes)

    def ocl_init(self):
        self.kernel = self.build_kernel(self.source, {"GAIN": 2.5}, name=self.kernel_name)

    def ocl_run(self):
        self.launch(self.kernel, *self.args(), **self.geometry)

    def numpy_run(self):
        raise AssertionError("the device's path was not taken")

    cuda_init, cuda_run = ocl_init, ocl_run


@pytest.mark.parametrize("recordable", [True, False])
def test_a_units_own_kernel_gets_its_defines_and_arguments(gpu, recordable):
    unit = Own(recordable=recordable)
    run_in_loop(unit, steps=6, backend=gpu())
    assert (unit.y.mem == 6 * (np.arange(300) * 2.5 - 2.25)).all()


TWO = "KERNEL void one(GLOBAL float *y) { *y = 1; }\nKERNEL void two(GLOBAL float *y) { *y = 2; }"


def test_mistakes_in_a_units_own_kernel_are_explained(gpu):
    def only_y(unit):
        unit.args = lambda: [unit.y]
        return unit

    for unit, message in [
        (Own(source="\n\nKERNEL void f() { oops; }"), r"(?s)does not compile.*[:(]3[:)].*oops"),
        (Own(source=TWO), "2 kernels, so build_kernel needs name=.*one, two"),
        (Own(source=TWO, kernel_name="tow"), 'no kernel "tow". Did you mean "two"'),
        (Own(geometry={"group": 8192}), "a group has at most"),
        (Own(geometry={"threads": (4, 0)}), "threads must be a whole number"),
        (Own(args=lambda: ["text"], geometry={"threads": 1}), "not 'text'"),
        (only_y(Own()), "blend takes 6 arguments, not 1"),
        (Own(args=lambda: [Array([0], "f4"), 1] * 3), "argument 2 of blend"),
    ]:
        with pytest.raises(InputError, match=message):
            run_in_loop(unit, backend=gpu())
    unit = only_y(Own(source=TWO, kernel_name="two", geometry={"threads": 1}))
    run_in_loop(unit, backend=gpu())
    assert unit.y.mem[0] == 2


class Increment(OpUnit):
    def emit(self):
        self.x += 1


def halve(x):
    x *= 0.5


def test_units_without_a_path_for_the_device_run_on_the_host(gpu):
    class Recorded(AcceleratedUnit):
        recordable = True

        def numpy_init(self):
            self.kernel = self.build_kernel(halve)

        def numpy_run(self):
            self.launch(self.kernel, self.x)

    class Careless(Unit):
        def run(self):
            self.x.mem[1] = 0

    def run(device):
        first = Increment()
        first.x = Array([8.0, 8.0], "f4")
        others = [Recorded(), Increment(force_numpy=True), Increment(), Careless()]
        workflow = run_in_loop(
            first, *(x.link_attrs(first, "x") for x in others), steps=3, backend=device
        )
        return first.x.mem.tolist(), next(x.plan for x in scheduler_of(workflow).blocks if x.plan)

    device = gpu()
    values, plan = run(device)
    assert values == run(NumpyDevice())[0] == [5.375, 0]
    assert [part.device for part in plan.parts] == [device, device.host, device]


def test_a_large_arrays_mem_is_read_only_on_a_gpu(opencl):
    unit = Increment()
    unit.x = Array.zeros(5_000_000)
    run_in_loop(unit, backend=opencl())
    with pytest.raises(ValueError, match="read-only"):
        unit.x.mem[0] = 2
    unit.x.map_write()[0] = 2


def test_an_array_can_move_between_devices(opencl):
    x, plans = Array([0.0], "f4"), []
    for device in (opencl(), NumpyDevice(), opencl()):
        with Graph() as graph:
            x += 1
        plans.append(Plan(graph, device))
    for plan in plans * 2:
        plan.run()
    assert x.mem == 6


@pytest.mark.sampled(2)
def test_memory_is_given_back(gpu):
    device = gpu()
    classifier(150).run(backend=device, save=False)
    gc.collect()
    assert device.used == sum(slot._spare.nbytes for slot in device._staging._slots)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["heat", "kmeans"])
def test_the_examples_that_are_no_network_run_on_every_backend(name, gpu):
    build = runpy.run_path(str(ROOT / f"examples/{name}.py"))["build"]
    settings, key = {"heat": ((37, 0.2, 30), "mean"), "kmeans": ((1003, 5, 7), "inertia")}[name]
    device = gpu()
    results = build(*settings).run(backend=device)
    assert (results["backend"], results["fallbacks"]) == (device.backend, [])
    assert_close(results[key], build(*settings).run()[key], 1e-5)


def test_a_unit_can_call_pyopencl_itself(opencl):
    class Raw(AcceleratedUnit):
        def ocl_run(self):
            view = self.device.view(self.x)
            view *= 2

        def numpy_run(self):
            raise AssertionError("the device's path was not taken")

    first = Increment()
    first.x = Array([0.0, 1.0], "f4")
    run_in_loop(first, Raw().link_attrs(first, "x"), steps=3, backend=opencl())
    assert first.x.mem.tolist() == [14, 22]


if "pycuda" in LIBRARIES:  # it takes minutes to build, so CI goes without

    def test_a_unit_can_call_pycuda_itself(cuda_gpu):
        source = 'extern "C" __global__ void twice(float *x) { x[threadIdx.x] *= 2; }'

        class Raw(AcceleratedUnit):
            def cuda_init(self):
                import pycuda.driver

                image = self.device._image(source, ())  # as SourceModule would, with nvcc
                self.twice = pycuda.driver.module_from_buffer(image).get_function("twice")

            def cuda_run(self):
                view = self.device.view(self.x)
                assert (view.shape, view.dtype) == ((2,), np.float32)
                stream = self.device.stream if self.step % 2 else None
                self.twice(view, block=(2, 1, 1), grid=(1, 1), stream=stream)

            def numpy_run(self):
                raise AssertionError("the device's path was not taken")

        first = Increment()
        first.x = Array([0.0, 1.0], "f4")
        run_in_loop(first, Raw().link_attrs(first, "x"), steps=3, backend=cuda_gpu())
        assert first.x.mem.tolist() == [14, 22]

    def test_nvcc_serves_where_there_is_no_nvrtc(cuda_gpu, monkeypatch):
        monkeypatch.setitem(sys.modules, "cuda.bindings", None)
        device, case = cuda_gpu(), matmul_case(37, 18, 203)
        assert "nvcc" in device.describe()
        inputs = case.inputs("float32")
        assert_close(compute(case.function, *inputs, device=device), case.expected(*inputs), 1e-5)


def test_a_gpu_newer_than_the_compiler_gets_ptx():
    pytest.importorskip("cuda.bindings")
    image = cuda_compiler.Nvrtc().compile('extern "C" __global__ void f() {}', 990)
    assert b".entry f(" in image and image.endswith(b"\0")


def test_auto_takes_cuda_then_an_opencl_gpu_then_the_cpu(stand_in, opencl, monkeypatch, caplog):
    monkeypatch.delenv("MOKOSH_BACKEND")
    assert "CUDA, Stand-in (sm_90, cuda-bindings" in open_device().describe()
    stand_in.configure(architecture=35)
    first = opencl()
    assert open_device().backend == ("numpy" if "no GPU" in first.describe() else "opencl")
    assert "cuda is not used: NVRTC" in caplog.text and "cannot compile for Stand-in" in caplog.text
    import pyopencl

    monkeypatch.setattr(pyopencl.Device, "type", pyopencl.device_type.GPU)
    assert open_device().backend == "opencl"


def test_mixed_precision_says_where_it_does_not_apply(stand_in, caplog, monkeypatch):
    assert "mixed precision" in open_device("cuda", precision="mixed").describe()
    assert not caplog.records
    stand_in.configure(architecture=75)
    monkeypatch.setenv("MOKOSH_ISA", "avx2")  # which has no bfloat16 on any processor
    for backend in ("cuda", "opencl", "numpy"):
        assert open_device(backend, precision="mixed").precision == "float32"
    assert caplog.text.count("so this device runs float32") == 3


def test_cuda_is_refused_after_a_fork(stand_in, monkeypatch):
    device = CUDADevice()
    with monkeypatch.context() as patch:
        patch.setattr(cuda, "_started_in", [os.getpid() + 1])
        for use in (CUDADevice, device.finish):
            with pytest.raises(DeviceError, match=r"forked.*spawn"):
                use()


def test_the_stand_in_catches_what_it_should(stand_in):
    device = CUDADevice(driver="cuda-bindings")
    driver, buffer = device._driver, device.allocate(8)
    call = device.build_kernel(TWO, {}).named("one").bind([Array.zeros(1)], []).launch().code
    address = np.uint64(int(buffer.handle)).tobytes()

    def launch(grid=(1, 1, 1), block=(1, 1, 1), args=address):
        driver.launcher(call.function.handle, grid, block, args)(device._stream)

    with pytest.raises(DeviceError, match="INVALID_CONTEXT"):
        launch()
    assert "had no context" in stand_in.complaints()
    for wrong, complaint in [
        (lambda: launch(block=(2048, 1, 1)), "function->most"),
        (lambda: launch(grid=(1, 70000, 1)), "grid.y < 65536"),
        (lambda: launch(args=address[:4]), "function->bytes"),
        (lambda: driver.copy_in(int(buffer.handle), np.zeros(9, "u1"), device._stream), "inside"),
    ]:
        with pytest.raises(DeviceError), device.active():
            wrong()
        assert complaint in stand_in.complaints()


@pytest.mark.parametrize("group", [1, 16], ids=["between groups", "within a group"])
def test_the_stand_in_shows_up_a_race_whichever_way_it_runs(group, stand_in):
    unit = Own(source="KERNEL void last(GLOBAL float *y) { *y = GLOBAL_ID(0); }", recordable=False)
    unit.args, unit.geometry = lambda: (unit.y,), {"threads": 16, "group": group}
    winners = set()
    unit.cuda_run = lambda: (unit.ocl_run(), winners.add(unit.y.mem[0]))
    run_in_loop(unit, steps=2, backend=CUDADevice())
    assert winners == {0, 15}


def devices(*hidden, **env):
    Path("sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({hidden}))")
    done = mokosh("devices", env={"PYTHONPATH": first_on_path("."), "MOKOSH_BACKEND": "", **env})
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_devices_explains_what_is_missing(opencl):
    assert f"opencl   {'0: ' * (opencl().count > 1)}{opencl().describe()[:20]}" in devices()
    assert (
        "pyopencl cannot be imported" in (text := devices("pyopencl")) and "`opencl` extra" in text
    )
    if not HAS_NVIDIA_DRIVER:
        assert "NVIDIA's driver is not installed" in text and "auto     CPU" in text


def test_devices_explains_a_missing_cuda_package(stand_in):
    library = {"LD_LIBRARY_PATH": str(stand_in.folder)}
    assert "auto     CUDA, Stand-in" in devices(**library)
    assert "Install Mokosh's `cuda` extra" in devices("cuda.bindings", "pycuda", **library)


def test_a_missing_opencl_runtime_is_explained(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("pyopencl"), "get_platforms", list)
    with pytest.raises(InputError, match=r"no OpenCL runtime has a device.*pyopencl\[pocl\]"):
        OpenCLDevice()


def test_a_pocl_that_cannot_compile_for_this_processor_is_explained(monkeypatch):
    device = SimpleNamespace(version="OpenCL 3.0 PoCL HSTR: pthread-x86_64-pc-linux-gnu-generic")
    platform = SimpleNamespace(name="PoCL", get_devices=lambda: [device])
    monkeypatch.setattr(pytest.importorskip("pyopencl"), "get_platforms", lambda: [platform])
    with pytest.raises(InputError, match="PoCL: this build is too old for the processor"):
        OpenCLDevice()


def test_sizes():
    texts = ["200MB", "1.5 GiB", "64k", 4096, "7b"]
    assert [parse_size("x", x) for x in texts] == [200_000_000, 3 * 2**29, 64_000, 4096, 7]
    for wrong in ["", "0", "-1MB", "MB", "1e9", "5XB", True, "9" * 5000]:
        with pytest.raises(InputError, match="x must be a size"):
            parse_size("x", wrong)
    assert [size_text(x) for x in (999, 1000, 47_040_000)] == ["999 bytes", "1 kB", "47 MB"]
