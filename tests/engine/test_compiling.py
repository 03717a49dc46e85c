"""Kernels that other processes compile."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from mokosh.engine import DeviceError, NumpyDevice
from mokosh.engine.cpu import compiler

# It adds each function to the backlog, gives the helpers time, and only then takes part itself.
SCRIPT = """
import ctypes, sys, time
from mokosh.engine import NumpyDevice
from mokosh.engine.cpu import compiler

compiler.TEXT_A_HELPER, cores, sys.executable = 100, int(sys.argv[1]), sys.argv[2]
texts = [f"define i64 @f() {{ ret i64 {n} }}" for n in range(20)]
functions = [compiler.function_of(text, "f", NumpyDevice().target, cores) for text in texts]
for helper in compiler._backlog._helpers:
    helper.join()
print(sum(not function.text for function in functions))
compiler.compile_waiting()
assert [ctypes.CFUNCTYPE(ctypes.c_int64)(x.address)() for x in functions] == list(range(20))
"""


def compiled_by_helpers(cache, cores, python=sys.executable):
    environment = os.environ | {"MOKOSH_CACHE": str(Path(cache).resolve())}
    command = [sys.executable, "-c", SCRIPT, str(cores), python]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    return int(run.stdout), {x.name: x.read_bytes() for x in Path(cache).glob("kernels-*/*")}


def test_helpers_give_the_same_code_and_are_not_needed():
    alone, helped = compiled_by_helpers("a", 1), compiled_by_helpers("b", 3)
    broken = compiled_by_helpers("c", 3, "no-such-python")
    assert (alone[0], helped[0], broken[0]) == (0, 20, 0)
    assert len(alone[1]) == 20
    assert alone[1] == helped[1] == broken[1]


def test_a_kernel_that_llvm_refuses_is_an_error_for_its_own_plan():
    target = NumpyDevice().target
    bad = compiler.function_of("define i64 @f() { ret i32 1 }", "f", target, 2)
    compiler.compile_waiting()
    with pytest.raises(DeviceError, match="LLVM refused a kernel"):
        _ = bad.address
