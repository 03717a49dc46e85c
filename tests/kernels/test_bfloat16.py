"""Mixed precision on the CPU: emulated, compiled for processors that have it, and run on those."""

import math
import re
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from llvmlite.binding import llvm_version_info
from op_cases import attention_case, conv_case, matmul_case, over
from support import GuardedDevice, assert_close, batch, compute

from mokosh import kernels as ops
from mokosh.engine import Array, Graph, InputError, NumpyDevice, gradients, open_device
from mokosh.engine.cpu import bfloat16, compiler, target
from mokosh.engine.cpu.ir import Kernel
from mokosh.engine.cpu.target import Target, in_mixed_precision
from mokosh.engine.graph.fusion import optimize
from mokosh.engine.graph.recording import Op, emit, result
from mokosh.kernels.cpu import mixed
from mokosh.kernels.cpu.windows import conv_costs
from mokosh.loaders import Dataset, FullBatchLoader
from mokosh.units import SGD, BatchNorm, Conv2d, Dense, ReLU, Trainer

EMULATED = {"precision": "mixed", "bfloat16": "emulated"}
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# In Apple's syntax, LLVM 20 lists `bfdot` without its registers.
APPLE = "arm64-apple-darwin" if llvm_version_info[0] > 20 else ARM
ISAS = ["avx512", "avx512", "avx2", "avx512", "neon"]


class Watched(GuardedDevice):
    """Emulates by default, and counts the kernels that work in bfloat16."""

    def __init__(self, **options):
        super().__init__(**{**EMULATED, "isa": "avx512", "threads": 1, **options})
        self.mixed = 0

    def lower(self, op):
        launches = super().lower(op)
        self.mixed += sum("bf16" in launch.name for launch in launches)
        return launches


def native(**options):
    try:
        return Watched(bfloat16="native", isa=None, **options)
    except InputError:
        pytest.skip("needs a processor with bfloat16 instructions")


@pytest.fixture
def always(monkeypatch):
    """Small shapes take the forms that they would not gain by."""
    for name in ("LEAST_DEPTH", "LEAST_USES", "LEAST_USES_FROM_AFAR"):
        monkeypatch.setattr(mixed, name, 0)
    for name, value in [("ROUNDING_CYCLES", 0), ("LEAST_PAIRED", 0), ("MOST_PAIRED_SHARE", 0.99)]:
        monkeypatch.setattr(conv_costs, name, value)
    monkeypatch.setattr(conv_costs.Winograd, "can_slide", lambda window: False)
    monkeypatch.setattr(target, "LEAST_CYCLES_PER_PIECE", 20)


def rounded(x):
    fraction, exponent = np.frexp(x.astype(float))
    return np.ldexp(np.rint(fraction * 256), exponent - 8)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def check(function, inputs, kernels=1, **options):
    """The operands are rounded to bfloat16, and nothing else is."""
    device = Watched(**options)
    actual = compute(lambda *x: list(function(*x)), *inputs, device=device)
    assert device.mixed == kernels
    exact = NumpyDevice(numba=False)
    expected = compute(lambda *x: list(function(*x)), *map(rounded, inputs), device=exact)
    for got, wanted in zip(actual, expected, strict=True):
        assert_close(got, wanted, 4e-6)


class Dot(Op):
    """The rounding and the dot product alone: `total + x[0] * y[0] + x[1] * y[1]`."""

    def __init__(self, x, y, total):
        self.reads, self.writes = [x, y, total], [result(total.shape, total.dtype)]

    def cpu(self, target):
        k, count = Kernel("dot", (), target), self.writes[0].size
        x, y, total, out = map(k.pointer, [*self.reads, *self.writes])
        for at, lanes in k.tiles(count, target.lanes(x.dtype)):
            pairs = [
                bfloat16.interleaved(z.load(at, lanes), z.load(count + at, lanes)) for z in (x, y)
            ]
            out.store(at, bfloat16.dot(*pairs, total.load(at, lanes)))
        return [k]


def dots(device, *inputs):
    def function(*arrays):
        emit(op := Dot(*arrays))
        return op.writes[0]

    return compute(function, *inputs, device=device)


def hard_operands(count=2048):
    """Ties, cancellation, the ends of float32's range, and values that are no numbers."""
    rng = np.random.default_rng(0)
    scales = 2.0 ** rng.choice([0, 0, 0, -63, 63], count)
    values = rng.standard_normal((5, count)) * 2.0 ** rng.integers(-6, 3, (5, count)) * scales
    values[4] = np.clip(values[4] * scales, -3e38, 3e38)
    values = values.astype(np.float32)
    ties = rng.random(values.shape) < 0.2
    values.view(np.uint32)[ties] = values.view(np.uint32)[ties] >> 16 << 16 | 0x8000
    odd = rng.random(values.shape) < 0.02
    values[odd] = rng.choice([0, np.inf, -np.inf, np.nan, 1e-39, 3.4e38, -3.39e38], odd.sum())
    values.view(np.uint32)[0, 0] = 0x7F800001  # a NaN that would be cut down to infinity
    return values[:2], values[2:4], values[4]


def to_float(exact, bits=24, to_odd=False):
    """Rounds as the manuals say: to even or to odd, and with no denormal numbers."""
    if exact == 0 or not math.isfinite(exact):
        return exact
    unit = Fraction(2) ** (math.frexp(exact)[1] - bits)
    units = abs(Fraction(exact)) / unit
    size = (int(units) | (units != int(units)) if to_odd else round(units)) * unit
    if size >= 2**128:
        return math.copysign(math.inf, exact)
    return 0 if size < 2.0**-126 else size if exact > 0 else -size


def by_the_manual(isa, x, y, total):
    def read(value, bits):
        return 0 if abs(value) < 2.0**-126 else to_float(float(value), bits)

    first, second = (read(a, 8) * read(b, 8) for a, b in zip(x, y, strict=True))
    if isa != "neon":
        return to_float(to_float(read(total, 24) + second) + first)
    products = to_float(to_float(first) + to_float(second), to_odd=True)
    return to_float(read(total, 24) + products, to_odd=True)


@pytest.mark.parametrize("isa", ["avx512", "neon"])
def test_the_emulation_follows_the_manuals(isa):
    x, y, total = hard_operands()
    expected = [float(by_the_manual(isa, *each)) for each in zip(x.T, y.T, total, strict=True)]
    np.testing.assert_array_equal(dots(Watched(isa=isa), x, y, total), np.float32(expected))


def test_the_instruction_gives_the_bits_of_its_emulation():
    real = native()
    emulating = Watched(isa=real.target.isa)
    np.testing.assert_array_equal(*(dots(x, *hard_operands()) for x in (real, emulating)))


@over(
    [
        matmul_case(77, 100, 135),
        conv_case((2, 9, 9, 32), (3, 3), 48, 2, 1),
        attention_case((2,), 70, 107, (32, 40), None, True),
    ]
)
def test_native_kernels_give_the_bits_of_emulated_ones(case):
    real, inputs = native(threads=2), case.inputs("float32")
    emulating = Watched(isa=real.target.isa, threads=2)
    both = [compute(case.everything, *inputs, device=x) for x in (real, emulating)]
    assert real.mixed
    for got, wanted in zip(*both, strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("seed", range(40))
def test_products_of_random_shapes(seed, always):
    rng = np.random.default_rng(seed)
    m, n, depth = (int(x) for x in np.exp(rng.uniform(0.7, [5.5, 5.5, 8])))
    case = matmul_case(m, n, depth, *map(bool, rng.integers(0, 2, 2)))
    isa, threads = ISAS[seed // 5 % 5], int(rng.integers(1, 7))
    check(lambda *x: [case.function(*x)], case.inputs("float32"), isa=isa, threads=threads)


@pytest.mark.sampled(3)
@over(
    [
        matmul_case(131, 530, 1201),
        matmul_case(400, 390, 257, True),
        matmul_case(100, 97, 9001, True),
        matmul_case(33, 40, 9001, False, True),
    ]
)
def test_large_products_with_a_formula(case):
    def layer(a, b):
        return [ops.relu(case.function(a, b) + 0.5)]

    check(layer, case.inputs("float32"), threads=2)


def test_views_and_stacks():
    def heads(x, y):
        a, b = (z.reshape(2, 40, 3, 37).transpose(0, 2, 1, 3) for z in (x, y))
        return [a[..., 2:] @ b[:1, :, ::-1, 2:].transpose(0, 1, 3, 2), a.transpose(0, 1, 3, 2) @ b]

    check(heads, normal((2, 40, 111), (2, 40, 111)), kernels=2)


def test_padding_stays_out_of_a_weight_gradient():
    x, gradient = normal((48, 40), (48, 64))
    x[21:] = gradient[21:] = np.nan
    actual = compute(lambda a, b: a.T @ b, batch(x, 21), batch(gradient, 21), device=Watched())
    assert_close(actual, rounded(x[:21]).T @ rounded(gradient[:21]), 2e-6)


def test_small_products_and_other_types_are_left_alone():
    def products(a, b):
        integers = (9 * a).astype(np.int32) @ (9 * b).astype(np.int32)
        return [a[:4] @ b, a @ b[:, :10], a.astype(np.float64) @ b, integers]

    inputs, plain = normal((64, 64), (64, 64)), GuardedDevice(isa="avx512", threads=1)
    both = [compute(products, *inputs, device=x) for x in (Watched(), plain)]
    for got, wanted in zip(*both, strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("seed", range(30))
def test_random_convolutions_and_their_gradients(seed, always):
    rng, rank = np.random.default_rng(seed), [2, 2, 1, 3][seed // 2 % 4]
    size, stride, dilation = (rng.integers(1, most, rank).tolist() for most in (4, 3, 3))
    if seed % 3 == 0:
        stride = [1] * rank
    if seed % 7 == 6:
        size = stride = [1] * rank
    padding = [int(rng.integers(0, n)) for n in size]
    sides = rng.integers(7, {1: 400, 2: 14, 3: 9}[rank], rank).tolist()
    channels, filters = (2 * int(n) for n in rng.integers(1, 20, 2))
    convolve = {1: ops.conv1d, 2: ops.conv2d, 3: ops.conv3d}[rank]

    def forward(x, w):
        return convolve(x, w, tuple(stride), tuple(padding), dilation=tuple(dilation))

    def passes(x, w, gradient):
        return [y := forward(x, w), *gradients(ops.sum(y * gradient), [x, w])]

    inputs = normal((int(rng.integers(1, 4)), *sides, channels), (*size, channels, filters))
    with Graph():
        inputs += normal(forward(*map(Array, inputs)).shape)
    check(passes, inputs, kernels=3, isa=ISAS[seed // 6], threads=int(rng.integers(1, 5)))


@pytest.mark.sampled(8)
@pytest.mark.parametrize("seed", range(2, 10))
def test_attention(seed):
    rng = np.random.default_rng(seed)
    queries, keys, *widths = map(int, rng.integers([32, 32, 16, 16], [150, 250, 50, 50]))
    mask = [None, (1, keys), (queries, keys)][seed % 3]
    case = attention_case((int(rng.integers(1, 4)),), queries, keys, widths, mask, seed % 2 == 0)
    device, inputs = Watched(isa=ISAS[seed % 5], threads=seed % 4 + 1), case.inputs("float32")
    actual = compute(case.everything, *inputs, device=device)
    expected = compute(case.everything, *inputs, device=NumpyDevice(numba=False))
    assert device.mixed == 2
    for got, wanted in zip(actual, expected, strict=True):
        assert_close(got, wanted, 2**-6)


def test_a_product_in_a_loop():
    def products(start, steps, weights):
        return ops.scan(lambda total, x: (total * x, (total * x) @ weights), start, steps)[1]

    start, steps, weights = normal((13, 45), (4, 13, 45), (45, 50))
    steps = np.sign(steps)
    actual = compute(products, start, steps, weights, device=Watched(threads=2))
    assert_close(actual, rounded(start) * np.cumprod(steps, 0) @ rounded(weights), 2e-6)


@pytest.mark.slow
def test_a_network_trains_as_in_float32():
    x, rule = normal((192, 24, 24, 2), (2 * 24 * 24, 4))
    data = Dataset.from_arrays(x, (x.reshape(192, -1) @ rule).argmax(1))

    def losses(**options):
        layers = [Conv2d(32, 3, padding=1), BatchNorm(), ReLU(), Conv2d(32, 1), BatchNorm(), ReLU()]
        layers += [Conv2d(48, 3, 2), ReLU(), Dense(64), ReLU(), Dense(4)]
        loader = FullBatchLoader(data, 32, validation_ratio=0)
        trainer = Trainer(loader, layers, solver=SGD(0.01), epochs=3)
        trainer.run(backend=NumpyDevice(threads=2, isa="avx512", **options), save=False)
        return [epoch["train"]["loss"] for epoch in trainer.history]

    exact, actual = losses(), losses(**EMULATED)
    assert actual != exact and exact[-1] < 0.9 * exact[0]
    assert_close(actual, exact, 0.01)


def loops_of(text):
    """Each stretch of instructions from a label to a jump back to it."""
    for label, body in re.findall(r"^(\.?LBB\w+):((?:\n(?!\.?LBB).*)*)", text, re.MULTILINE):
        inside, jump, _ = body.partition(f"{label}\n")
        if jump or body.endswith(label):
            yield inside


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "machine",
    [
        Target("avx512", X86, "znver4", "", 2, bfloat16="native"),
        Target("avx512", X86, "znver5", "", 2, bfloat16="native"),
        Target("avx512", X86, "sapphirerapids", "", 2, bfloat16="native"),
        Target("neon", ARM, "neoverse-v1", "", 2, bfloat16="native"),
        Target("neon", APPLE, "apple-m2", "", 2, bfloat16="native"),
    ],
    ids=lambda machine: machine.cpu,
)
def test_inner_loops_keep_enough_sums_in_registers(machine):
    """The instruction takes up to six cycles, and two can begin in each."""
    cases = [matmul_case(256, 512, 384), conv_case((2, 48, 48, 32), (3, 3), 64, 2, 1)]
    for case in [*cases, attention_case((2,), 192, 192, (64, 64), None, False)]:
        with Graph() as graph:
            outputs = case.everything(*map(Array, case.inputs("float32")))
        fused = optimize(graph.ops, {x.storage for x in outputs})
        kernels = [k for op in fused for k in op.cpu(machine) if "bf16" in k.name]
        assert len(kernels) >= 2
        for kernel in kernels:
            text = compiler.assembly(kernel.text(), machine)
            assert re.search(r"vcvtne2ps2bf16|bfcvtn", text) and "__trunc" not in text
            pattern = r"vdpbf16ps.*(zmm\d+)|bfdot\S*\s+(v\d+)"
            loops = [(len(set(re.findall(pattern, x))), x) for x in loops_of(text)]
            assert max(sums for sums, _ in loops) >= 12
            for sums, loop in loops:
                assert not (sums and re.search(r"(16|64)-byte (Folded )?(Spill|Reload)", loop))


@pytest.mark.parametrize(
    ("machine", "facts", "present", "quick"),
    [
        (Target("avx512", X86, "znver4", "+avx512bf16,+sse4a"), "", True, True),
        (Target("avx2", X86, "znver3", "-avx512bf16,+sse4a"), "", False, False),
        (Target("avx512", X86, "sapphirerapids", "+avx512bf16,-sse4a"), "", True, False),
        (Target("neon", ARM, "neoverse-v1", "+neon"), "fp bf16 0x41", True, True),
        (Target("neon", ARM, "neoverse-n1", "+neon"), "fp 0x41", False, False),
        (Target("neon", ARM, "generic", ""), "fp bf16 0x61", True, False),
    ],
    ids=["Zen 4", "Zen 3", "Sapphire Rapids", "Graviton 3", "Graviton 2", "Linux on a Mac"],
)
def test_the_instructions_are_used_where_they_are_quick(
    machine, facts, present, quick, monkeypatch
):
    monkeypatch.setattr(target, "_cpu_info", lambda field: facts.split())
    assert in_mixed_precision(machine).bfloat16 == ("native" if quick else None)
    assert in_mixed_precision(machine, "emulated") == replace(machine, bfloat16="emulated")
    if present:
        assert "bf16" in in_mixed_precision(machine, "native").features
    else:
        with pytest.raises(InputError, match="has no bfloat16 instructions"):
            in_mixed_precision(machine, "native")


def test_the_variable_chooses_the_form_of_mixed_precision_alone(monkeypatch):
    monkeypatch.setenv("MOKOSH_BFLOAT16", "emulated")
    device = open_device("numpy", precision="mixed")
    assert device.precision == "mixed" and "emulated bfloat16" in device.describe()
    assert open_device("numpy").target.bfloat16 is None
    monkeypatch.setenv("MOKOSH_BFLOAT16", "emulate")
    with pytest.raises(InputError, match=r'no form of bfloat16 "emulate".*emulated'):
        open_device("numpy", precision="mixed")
