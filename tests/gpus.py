"""Fixtures for the OpenCL and CUDA devices present, and for the stand-in for CUDA's driver."""

import functools
import importlib.util
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import stand_in as stand_in_driver

from mokosh.engine import Array, CUDADevice, Graph, InputError, OpenCLDevice, WorkflowError
from mokosh.engine.gpu import cuda
from mokosh.engine.graph.fusion import optimize
from mokosh.kernels.gpu.bfloat16 import is_bfloat16
from mokosh.kernels.rewrites.bfloat16 import in_bfloat16

NO_GPU = "needs a GPU"
LIBRARIES = [
    name
    for name, module in (("cuda-bindings", "cuda"), ("pycuda", "pycuda"))
    if importlib.util.find_spec(module)
]
HAS_NVIDIA_DRIVER = cuda._has_system_driver()  # asked before any stand-in is loaded
CAN_STAND_IN = sys.platform == "linux" and bool(shutil.which("c++")) and not HAS_NVIDIA_DRIVER


def _count(backend):
    try:
        return backend().count
    except InputError:
        return 0


OPENCL = [f"opencl-{index}" for index in range(_count(OpenCLDevice) or 1)]
CUDA = ["cuda-bindings", *LIBRARIES[1:]]
STAND_INS = [f"stand-in-{library}" for library in LIBRARIES] if CAN_STAND_IN else []
_compiled = {}


def open_gpu(name, **options):
    """A new device. Those of one name share their compiled kernels, to save the tests' time."""
    backend, _, detail = name.partition("-")
    try:
        if backend == "opencl":
            device = OpenCLDevice(index=int(detail), **{"tune": False} | options)
        elif name in STAND_INS:
            stand_in_driver.load()
            device = CUDADevice(driver=name.removeprefix("stand-in-"), **{"tune": False} | options)
        elif HAS_NVIDIA_DRIVER:
            device = CUDADevice(driver=name, **options)
        else:
            pytest.skip(NO_GPU)
    except InputError as error:
        pytest.skip(str(error) if backend == "opencl" else f"{NO_GPU}: {error}")
    first = _compiled.setdefault((name, *device.identity), device)
    if backend == "opencl":
        device.context, device.queue = first.context, first.queue
    device._functions = first._functions
    return device


def poisoned(device):
    """Each buffer is new and starts as NaN, so an element that no kernel wrote is noticed."""
    allocate = device.allocate

    def allocate_poisoned(nbytes):
        buffer = allocate(nbytes)
        device.upload(np.full(nbytes, 0xFF, np.uint8), buffer)
        return buffer

    device.allocate, device.reuses_buffers = allocate_poisoned, False
    return device


def skipping_float64(device):
    """A device without float64 skips a test only once that asks for it."""
    require_types = device._require_types

    def require_or_skip(kernels):
        try:
            require_types(kernels)
        except WorkflowError:
            pytest.skip(f"{NO_GPU} that has float64")

    device._require_types = require_or_skip
    return device


def like_a_large_gpu(device):
    """A CPU runtime has few compute units, and would never get a GPU's splits and tiles."""
    if "no GPU" in device.describe():
        device.target = replace(device.target, units=132)
    return device


@pytest.fixture
def stand_in():
    """The stand-in, which must have nothing to complain of when the test ends."""
    if not STAND_INS:
        pytest.skip("the stand-in needs Linux, a C++ compiler, NVRTC, and no real driver")
    driver = stand_in_driver.load()
    yield driver
    driver.configure()
    assert driver.complaints() == ""


def _opener(request):
    if request.param in STAND_INS:
        request.getfixturevalue("stand_in")
    return functools.partial(open_gpu, request.param)


@pytest.fixture(params=[OPENCL[0], *(STAND_INS or CUDA)])
def gpu(request):
    """Opens one device of each backend and driver."""
    return _opener(request)


@pytest.fixture(params=STAND_INS or CUDA)
def cuda_gpu(request):
    return _opener(request)


@pytest.fixture
def opencl():
    return functools.partial(open_gpu, OPENCL[0])


def rounded(x):
    """To bfloat16, as float64."""
    bits = np.asarray(x, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).view(np.float32).astype(float)


@pytest.fixture
def mixed_gpu(cuda_gpu):
    device = poisoned(cuda_gpu(precision="mixed"))
    if device.precision != "mixed":
        pytest.skip("needs a GPU with bfloat16")
    return device


def halved(function, *shapes):
    """The sizes of the arrays that are planned in bfloat16."""
    with Graph() as graph:
        outputs = function(*map(Array.zeros, shapes))
    alive = {x.storage for x in outputs}
    planned = in_bfloat16(optimize(graph.ops, alive), alive)
    return sorted(x.size for op in planned for x in op.writes if is_bfloat16(x))
