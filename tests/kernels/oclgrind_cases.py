"""Run under Oclgrind by test_gpu_ops.py: `oclgrind_cases.py UNITS`, `chains` or `faulty NAME`.

Oclgrind interprets, so this takes the table's lighter cases, and a small case for each way of
cutting up work that only the heavy ones reach. It prints the kinds of kernel that ran.
"""

import sys
from dataclasses import replace

import numpy as np
from chain_cases import BY_ROWS, CHAINS, IN_ONE_GROUP, checked, with_small_groups
from op_cases import CASES, conv_case, matmul_case, reduce_case
from support import assert_close, compute

from mokosh import kernels as ops
from mokosh.engine import Array, Graph, NumpyDevice, OpenCLDevice, Plan
from mokosh.engine.graph.recording import emit

MOST_ELEMENTS = 4000
CUTS = [
    matmul_case(5, 6, 9000),
    matmul_case(70, 68, 12),
    conv_case((2, 7, 6, 4), (3, 3), 8, 1, 1),
    reduce_case("sum", (33000,), None),
    reduce_case("max", (2200, 8), 0),
    reduce_case("sum", (70, 260), 1),
]
FAULTS = {
    "race": "KERNEL void faulty(GLOBAL float *x) { x[0] = GLOBAL_ID(0); }",
    "overrun": "KERNEL void faulty(GLOBAL float *x) { x[GLOBAL_ID(0) + 1] = 1; }",
}


def faulty(device, name):
    x = Array.zeros(64)
    with Graph() as graph:
        emit(device.build_kernel(FAULTS[name], {}).bind([x], [x]))
    Plan(graph, device).run()
    device.finish()


def in_parts(device):
    rows, picks = Array(np.arange(6000.0).reshape(500, 12)), np.array([0, 499, 170, 171, 340])
    rows.storage.pinned, device.largest_buffer = True, 16384
    assert (compute(ops.take, rows, picks, device=device) == rows.mem[picks]).all()


def main(units, *args):
    device = OpenCLDevice(tune=False)
    assert "Oclgrind" in device.describe()
    if units == "faulty":
        return faulty(device, *args)
    if units == "chains":
        device.reuses_buffers = False
        for case in [*CHAINS, *BY_ROWS, *IN_ONE_GROUP]:
            print(*(launch.name for launch in checked(case, with_small_groups(device))[1]))
        return None
    device.target, device.reuses_buffers = replace(device.target, units=int(units)), False
    kinds, calls = set(), device.calls

    def noting_kinds(routines):
        names = (name for x in routines for y in x.stages for name in y.name.split("_then_"))
        kinds.update(name.rpartition("_")[0] for name in names)
        return calls(routines)

    device.calls = noting_kinds
    light = [case for case in CASES if sum(map(np.prod, case.shapes)) <= MOST_ELEMENTS]
    for case in [*CUTS, *light]:
        inputs = case.inputs("float32")
        expected = compute(case.everything, *inputs, device=NumpyDevice(numba=False))
        actual = compute(case.everything, *inputs, device=device)
        for got, wanted in zip(actual, expected, strict=True):
            assert_close(got, wanted, 1e-5)
    in_parts(device)
    print(*kinds)


if __name__ == "__main__":
    main(*sys.argv[1:])
