"""DLPack and `__cuda_array_interface__`, both ways."""

import ctypes
import gc
import weakref

import numpy as np
import pytest
from gpus import HAS_NVIDIA_DRIVER, STAND_INS, open_gpu
from support import run_in_loop

from mokosh.engine import (
    Array,
    Graph,
    NumpyDevice,
    OpUnit,
    OutOfDeviceMemory,
    Plan,
    WorkflowError,
)
from mokosh.engine.gpu.cuda_driver import Owned
from mokosh.engine.gpu.device import Buffer

pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def incrementing(x, device):
    with Graph() as graph:
        x += 1
    return Plan(graph, device)


def peek(device, address, count):
    values = np.empty(count, "f4")
    device.download(Buffer(Owned(address), values.nbytes), values)
    return values.tolist()


def poke(device, address, values):
    device.upload(np.array(values, "f4"), Buffer(Owned(address), 4 * len(values)))


class Foreign:
    """Another library's tensor, with no DLPack."""

    def __init__(self, device, values, shape=None, strides=None, skip=0, read_only=False):
        self.buffer = device.allocate(4 * len(values))
        self.address = int(self.buffer.handle)
        poke(device, self.address, values)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": shape or (len(values),),
            "typestr": "<f4",
            "data": (self.address + 4 * skip, read_only),
            "strides": strides,
        }


def test_an_array_lends_its_device_side_and_sees_what_is_written_there(cuda_gpu):
    device, other, x = cuda_gpu(), cuda_gpu(), Array([1, 2, 3, 4], "f4")
    assert not hasattr(x, "__cuda_array_interface__") and x.__dlpack_device__() == (1, 0)
    plan = incrementing(x, device)
    plan.run()
    address = x.__cuda_array_interface__["data"][0]
    assert address == int(x.storage.buffer.handle) and peek(other, address, 4) == [2, 3, 4, 5]
    for value in (7, 8):
        poke(other, address, [value])
        assert x.mem.tolist() == [value, 3, 4, 5]
    x.mem[1] = 0
    assert x.mem.tolist() == [8, 0, 4, 5]
    plan.run()
    assert np.from_dlpack(x).tolist() == peek(other, address, 4) == [9, 1, 5, 6]
    part = x[1::2].__cuda_array_interface__
    assert (part["data"][0], part["shape"], part["strides"]) == (address + 4, (2,), (8,))


@pytest.mark.parametrize("versioned", [False, True])
def test_a_capsule_names_the_gpu_and_keeps_the_memory_until_it_is_dropped(versioned, cuda_gpu):
    device, x = cuda_gpu(), Array([1, 2], "f4")
    incrementing(x, device).run()
    assert x.__dlpack_device__() == (2, 0)
    capsule = x.__dlpack__(stream=1, max_version=(1, 0) if versioned else None)
    name, offset = (b"dltensor_versioned", 32) if versioned else (b"dltensor", 0)
    tensor = pointer_of(capsule, name) + offset
    address = ctypes.c_void_p.from_address(tensor).value
    assert list((ctypes.c_int32 * 3).from_address(tensor + 8)) == [2, 0, 1]  # CUDA, 0, one axis
    del x
    gc.collect()
    assert device.used == 8 and peek(device, address, 2) == [2, 3]
    del capsule
    gc.collect()
    assert device.used == 0


def test_dlpack_goes_there_and_back_on_one_memory(cuda_gpu):
    x = Array([[1, 2], [3, 4]], "f4")
    plan = incrementing(x, cuda_gpu())
    y = Array.from_dlpack(x)
    plan.run()
    assert y.mem.tolist() == [[2, 3], [4, 5]]
    incrementing(y, cuda_gpu()).run()
    assert x.mem.tolist() == [[3, 4], [5, 6]] == Array.from_dlpack(x.T).mem.T.tolist()


def test_one_plan_cannot_write_through_one_array_what_it_has_as_another(cuda_gpu):
    device = cuda_gpu()
    x = Array.from_dlpack(Foreign(device, range(8)))
    first, second, alias = map(Array.from_dlpack, (x[:4], x[4:], x[4:]))
    with Graph() as graph:
        first += second + alias
    Plan(graph, device).run()
    assert x.mem.tolist() == [8, 11, 14, 17, 4, 5, 6, 7]
    with Graph() as graph:
        second += 1
        doubled = alias + second
    with pytest.raises(WorkflowError, match="same memory"):
        Plan(graph, device, keep=[doubled])


def test_a_tensor_is_taken_with_no_copy_and_kept_alive(cuda_gpu):
    device = cuda_gpu()
    tensor = Foreign(device, [1, 2, 3])
    x, address, alive = Array.from_dlpack(tensor), tensor.address, weakref.ref(tensor)
    del tensor
    first, second = incrementing(x, cuda_gpu()), incrementing(x, cuda_gpu())
    for plan in (first, second, first):
        plan.run()
    assert x.storage.host is None and alive()
    device.finish_all()
    assert peek(device, address, 3) == [4, 5, 6]

    assert (x * 2).mem.tolist() == [8, 10, 12]
    incrementing(x, NumpyDevice()).run()
    x.unmap()
    assert peek(device, address, 3) == [5, 6, 7]
    poke(device, address, [0])
    assert (x * 2).mem.tolist() == [0, 12, 14]


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ({"shape": (2, 2), "strides": (4, 8)}, [[0, 2], [1, 3]]),
        ({"shape": (2,), "strides": (-8,), "skip": 3}, [3, 1]),
        ({"shape": (3,), "skip": 1}, [1, 2, 3]),
        ({"read_only": True}, [0, 1, 2, 3]),
    ],
)
def test_a_tensor_that_kernels_cannot_work_on_is_copied(form, expected, cuda_gpu):
    x = Array.from_dlpack(Foreign(cuda_gpu(), [0, 1, 2, 3], **form))
    assert x.storage.device is None and x.mem.tolist() == expected


def test_the_driver_says_which_gpu_has_an_address(cuda_gpu):
    device = cuda_gpu()
    if device._driver.library == "cuda-bindings":
        tensor, device.count = Foreign(device, [0]), 2
        assert device.index_of(tensor.address) == 0


def test_a_shared_array_stays_on_its_gpu(stand_in, opencl):
    x = Array.from_dlpack(Foreign(open_gpu(STAND_INS[0]), [0]))
    with pytest.raises(WorkflowError, match="cannot move to another device"):
        incrementing(x, opencl())


def test_a_workflow_with_a_shared_array_fails_rather_than_lose_a_write(stand_in):
    class Increment(OpUnit):
        def emit(self):
            self.x += 1

    unit, device = Increment(), open_gpu(STAND_INS[0])
    unit.x = Array.from_dlpack(Foreign(device, [0]))
    run_in_loop(unit, steps=3, backend=device)
    assert unit.x.mem == 3
    again = Increment()
    again.x = unit.x
    stand_in.fail("cuLaunchKernel", 1)
    with pytest.raises(OutOfDeviceMemory, match="another library shares"):
        run_in_loop(again, steps=3, backend=device)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_with_the_libraries_themselves(library, cuda_gpu):
    if not HAS_NVIDIA_DRIVER:
        pytest.skip("needs a GPU")
    other = pytest.importorskip(library, reason=f"needs a GPU, and {library}")
    if not other.cuda.is_available():
        pytest.skip(f"needs a GPU that {library} can use")
    tensor = other.ones(8, dtype=other.float32, **{"device": "cuda"} if library == "torch" else {})
    x = Array.from_dlpack(tensor)
    incrementing(x, cuda_gpu()).run()
    assert tensor.tolist() == [2] * 8
    y = Array.zeros(8)
    incrementing(y, cuda_gpu()).run()
    other.from_dlpack(y)[0] = 5
    assert y.mem.tolist() == [5] + [1] * 7
