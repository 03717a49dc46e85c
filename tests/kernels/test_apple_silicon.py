"""No Mac is at hand, so the kernels are compiled for one, and their object files are read."""

import struct

import pytest
from op_cases import CASES

from mokosh.engine import Array, Graph
from mokosh.engine.cpu import compiler, team, work_queue
from mokosh.engine.cpu.target import Target, runtime_target
from mokosh.engine.graph.fusion import optimize

M1 = Target("neon", "arm64-apple-darwin23.0.0", "apple-m1", "", 4)
MACH_O, ARM64, SYMBOL_TABLE, EXTERNAL = 0xFEEDFACF, 0x0100000C, 2, 1
# Of libSystem, which is in every process. The helpers of a C compiler's own library are not.
PRESENT = {"sin", "sinf", "cos", "cosf", "bzero", "memcpy", "memmove", "memset"}
PARTS = 4


def symbols(code):
    """The names that a Mach-O object for arm64 defines, and those that it needs."""
    magic, processor, _, _, commands = struct.unpack_from("<5I", code)
    assert (magic, processor) == (MACH_O, ARM64)
    at, defined, needed = 32, set(), set()
    for _ in range(commands):
        kind, size, table, count, names = struct.unpack_from("<5I", code, at)
        at += size
        if kind == SYMBOL_TABLE:
            for name, flags in struct.iter_unpack("<IB11x", code[table : table + 16 * count]):
                text = code[names + name :].partition(b"\0")[0].decode().removeprefix("_")
                (needed if flags == EXTERNAL else defined).add(text)
    return defined, needed


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_kernel_of_the_op_table_compiles_and_needs_only_the_system(dtype, part):
    texts = {}
    for case in CASES[part::PARTS]:
        with Graph() as graph:
            outputs = case.everything(*map(Array, case.inputs(dtype)))
        for op in optimize(graph.ops, {x.storage for x in outputs}):
            texts |= {kernel.text(): kernel.name for kernel in op.cpu(M1)}
    assert len(texts) > len(CASES) // PARTS
    for text, name in texts.items():
        defined, needed = symbols(compiler.compile_object(text, M1))
        assert name in defined and needed <= PRESENT, name


@pytest.mark.parametrize("module", [team, work_queue])
def test_the_loops_that_call_kernels_compile(module):
    target = runtime_target(M1)
    defined, needed = symbols(compiler.compile_object(module.runtime_text(target), target))
    assert defined and needed <= PRESENT


def test_a_call_of_a_compilers_helper_would_be_seen():
    text = "define i128 @f(i128 %a, i128 %b) { %q = sdiv i128 %a, %b  ret i128 %q }"
    assert symbols(compiler.compile_object(text, M1))[1] - PRESENT == {"__divti3"}
