"""scan and while_loop, beside the same loops in Python."""

import functools
import os
import signal
import threading

import numpy as np
import pytest
from exported import through_onnx
from gpus import poisoned
from support import GuardedDevice, assert_close, batch, compute

from mokosh import kernels as ops
from mokosh.engine import Array, Graph, InputError, NumpyDevice, Plan, WorkflowError, gradients
from mokosh.engine.graph.loop import Loop
from mokosh.kernels import scan, while_loop
from mokosh.kernels.control import totals
from mokosh.kernels.control.trees import leaves, rebuilt
from mokosh.kernels.ops.matmul import MatMul


def normal(*shapes, seed=0, dtype="f8"):
    rng = np.random.default_rng(seed)
    return [(rng.standard_normal(shape) / 2).astype(dtype) for shape in shapes]


def python_scan(body, carry, xs=None, *, length=None, reverse=False):
    """On ndarrays or Arrays. Recorded, it is the loop written out."""
    ys = {}
    for t in range(length or len(leaves(xs)[0]))[:: -1 if reverse else 1]:
        carry, y = body(carry, rebuilt(xs, [x[t] for x in leaves(xs)]))
        ys[t] = [leaf * 1 for leaf in leaves(y)]
    columns = zip(*(ys[t] for t in sorted(ys)), strict=True)
    return carry, rebuilt(y, [np.stack(column) for column in columns])


def python_while(condition, body, carry):
    while condition(carry):
        carry = body(carry)
    return carry


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm(loop, x, w, u, b, out):
    def cell(state, x):
        h, c = state
        z = x @ w + b + h @ u
        i, f, g, o = (z[:, 4 * k : 4 * k + 4] for k in range(4))
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(c)
        return (h, c), h @ out

    start = np.zeros((x.shape[0], 4), x.dtype)
    return loop(cell, (start, start), x.swapaxes(0, 1))


def backwards_with_trees(loop, x, y, w):
    def body(carry, row):
        a, b = carry["pair"]
        new = np.tanh(w @ a + w.T @ row["x"][::-1]) * row["y"]
        return {"pair": [b, new], "steps": carry["steps"] + 1}, (a[1:], None, [new.sum(), new])

    carry = {"steps": 0, "pair": [x[0], x[1] * 2]}
    return loop(body, carry, {"x": x[::-1], "y": y}, reverse=True)


def smoothing(loop, x):
    return loop(lambda level, x: (0.9 * level + np.exp(x), level), 0.0, x)


def nested(loop, x, w):
    def inner(h, x):
        h = np.tanh(h @ w + x)
        return h, h * x

    def outer(h, rows):
        h, ys = loop(inner, h, rows)
        return h * 0.5, ys.sum(0)

    return loop(outer, x[0, 0], x)


def stencil(loop, u, rate):
    def step(u, _):
        new = u * 1
        new[1:-1] += rate * (u[2:] + u[:-2] - 2 * u[1:-1])
        return new, u[3]

    return loop(step, u, length=5)


def written_in_place(loop, x, scale):
    def step(window, x):
        window[1:] = window[:-1]
        window[0] = x * scale
        return window, (window**2).sum(0)

    return loop(step, x[:3] * 1, x)


def mapping(loop, x, w):
    return loop(lambda _, x: (None, (np.tanh(x @ w[:, :2]), x, w[0] * 2)), None, x)


CASES = {
    lstm: normal((3, 5, 2), (2, 16), (4, 16), (16,), (4, 3)),
    backwards_with_trees: normal((6, 5), (6,), (5, 5)),
    smoothing: normal((40,)),
    nested: normal((3, 4, 6), (6, 6)),
    stencil: normal((9,), ()),
    written_in_place: normal((5, 2), (2,)),
    mapping: normal((4, 3), (3, 3)),
}


def with_gradients(case, loop, *inputs):
    outputs = [x for x in leaves(case(loop, *inputs)) if isinstance(x, Array) and x.dtype == "f8"]
    weights = normal(*(x.shape for x in outputs), seed=1)
    loss = sum(ops.sum(x * weight) for x, weight in zip(outputs, weights, strict=True))
    return [*outputs, *gradients(loss, inputs)]


def by_differences(case, inputs):
    """The outputs, and for each input a direction and the derivative along it."""

    def outputs(*inputs):
        found = map(np.asarray, leaves(case(python_scan, *inputs)))
        return [x for x in found if x.dtype == "f8"]

    def loss(at, step):
        values = outputs(*(x + step if n == at else x for n, x in enumerate(inputs)))
        weights = normal(*(x.shape for x in values), seed=1)
        return sum(np.sum(x * weight) for x, weight in zip(values, weights, strict=True))

    def slope(at, direction):
        return (loss(at, 1e-6 * direction) - loss(at, -1e-6 * direction)) / 2e-6

    directions = normal(*(x.shape for x in inputs), seed=2)
    return outputs(*inputs), [(x, slope(at, x)) for at, x in enumerate(directions)]


def check(case, found):
    outputs, slopes = by_differences(case, CASES[case])
    for actual, expected in zip(found, outputs, strict=False):
        assert_close(actual, expected, 1e-12)
    for gradient, (direction, slope) in zip(found[len(outputs) :], slopes, strict=True):
        assert_close(np.sum(np.asarray(gradient) * direction), slope, 1e-6)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("way", ["compiled", "references", "eager"])
def test_values_and_gradients_are_those_of_a_python_loop(case, way):
    if way == "eager":
        check(case, with_gradients(case, scan, *map(Array, CASES[case])))
        return
    device = GuardedDevice(threads=1, numba=way == "compiled")
    check(case, compute(lambda *x: with_gradients(case, scan, *x), *CASES[case], device=device))


@pytest.mark.slow
@pytest.mark.parametrize("case", [lstm, nested, written_in_place])
def test_scans_on_a_gpu(gpu, case):
    device = poisoned(gpu())
    check(case, compute(lambda *x: with_gradients(case, scan, *x), *CASES[case], device=device))


def test_the_reference_of_a_loop_stands_alone():
    with Graph() as graph:
        found = with_gradients(nested, scan, *map(Array, CASES[nested]))
    memory = {}

    def values(array):
        return array.view_of(memory.setdefault(array.storage, array.storage.host_bytes()))

    for op in graph.ops:
        op.reference(values)
    check(nested, [values(array) for array in found])


def planned_loops(length):
    inputs = [Array(x) for x in normal((8, length, 2), (2, 16), (4, 16), (16,), (4, 3))]
    with Graph() as graph:
        found = with_gradients(lstm, scan, *inputs)
    plan = Plan(graph, NumpyDevice(threads=1, numba=False), keep=found)
    loops = [x.code._loop for x in plan.launches if x.name == "scan"]
    assert all(isinstance(loop, Loop) for loop in loops)
    return len(plan.launches), loops


def test_a_recurrent_step_has_one_product_each_way_whatever_the_length():
    (few, _), (many, loops) = planned_loops(5), planned_loops(5000)
    assert few == many
    assert [sum(isinstance(op, MatMul) for op in loop.body) for loop in loops] == [1, 1]


def test_steps_are_not_kept_unless_they_are_read():
    w, h = map(Array, normal((64, 64), (8, 64)))
    with Graph() as graph:
        last, _ = scan(lambda h, _: (np.tanh(h @ w),) * 2, h, length=10**6)
    assert Plan(graph, NumpyDevice(threads=1), keep=[last]).arena_bytes < 4 * h.nbytes + w.nbytes


def test_a_gradient_of_a_scan_has_a_gradient():
    def second(loop, x, w):
        last, ys = loop(lambda h, x: (np.tanh(h @ w + x), h * h), x[0], x)
        first = gradients(ops.sum(last) + ops.sum(ys * ys), [x, w])
        return gradients(sum(ops.sum(g * g) for g in first), [x, w])

    inputs = normal((4, 2, 3), (3, 3))
    expected = second(python_scan, *map(Array, inputs))
    found = compute(lambda *x: second(scan, *x), *inputs, device=NumpyDevice(numba=False))
    for actual, wanted in zip(
        [*found, *second(scan, *map(Array, inputs))], expected * 2, strict=True
    ):
        assert_close(actual, wanted, 1e-12)


def test_a_sum_that_is_carried_along_stays_accurate(monkeypatch):
    monkeypatch.setattr(totals, "FEW_ELEMENTS", 0)
    monkeypatch.setattr(totals, "SMALL_BYTES", 0)

    def slope(w, x):
        total, _ = scan(lambda total, x: (total + w * x, None), w, x)
        return gradients(ops.sum(total), [w])

    x = np.full((10**6, 1), 0.1, "f4")
    (found,) = compute(slope, np.ones(8, "f4"), x, device=GuardedDevice(threads=1))
    assert_close(found, np.full(8, 1 + x.sum(dtype="f8")), 2e-7)


def test_padding_stays_out_of_a_scan_and_of_its_gradients():
    def centred(x, w):
        def body(h, x):
            h = np.tanh(x + (h - h.mean(axis=0)) @ w)
            return h, h

        last, ys = scan(body, np.zeros(x.shape[::2]), x.swapaxes(0, 1))
        loss = ops.sum(ys * ys) + ops.mean(last)
        return loss, *gradients(loss, [w, x])

    x, w = normal((5, 4, 3), (3, 3))
    loss, by_w, by_x = compute(centred, batch(x, 3), w, device=GuardedDevice(threads=1))
    for actual, expected in zip(
        (loss, by_w, by_x[:3]), centred(Array(x[:3]), Array(w)), strict=True
    ):
        assert_close(actual, expected, 1e-12)
    assert not by_x[3:].any()


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_body_may_write_outer_state_and_call_the_host(opencl, on_gpu):
    def run(loop, x, seen, count):
        def body(total, x):
            seen[...] = seen * 2 + x[0]
            count[...] += 1
            return total + np.linalg.solve(x, seen), seen

        return loop(body, x[0, 0], x)

    (x,) = normal((4, 3, 3))
    state = np.zeros(3), np.zeros((), int)
    arrays = [Array(values) for values in state]
    with Graph() as graph:
        found = run(scan, Array(x), *arrays)
    Plan(graph, opencl() if on_gpu else NumpyDevice(threads=1), keep=found).run(times=3)
    expected = [run(python_scan, x, *state) for _ in range(3)][-1]
    for actual, wanted in zip([*found, *arrays], [*expected, *state], strict=True):
        assert_close(actual, wanted, 1e-12)


def jacobi(loop, u):
    def sweep(state):
        u, _, steps = state
        new = u * 1
        new[1:-1] = (u[2:] + u[:-2]) / 2
        return new, abs(new - u).max(), steps + 1

    return loop(lambda state: state[1] > 1e-2, sweep, (u, np.inf, 0))


def halvings(scanning, looping, x):
    def count(total, x):
        _, steps = looping(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))
        return total + steps, steps

    return scanning(count, 0, x)


def loops_on_conditions(scanning, looping, u, x):
    return [*jacobi(looping, u), *halvings(scanning, looping, x)]


def check_conditions(device):
    inputs = *normal((7,)), np.array([0.5, 3, 100, 1, 8.5])
    if device is None:
        found = loops_on_conditions(scan, while_loop, *map(Array, inputs))
    else:
        found = compute(
            lambda *x: loops_on_conditions(scan, while_loop, *x), *inputs, device=device
        )
    expected = loops_on_conditions(python_scan, python_while, *inputs)
    for actual, wanted in zip(found, expected, strict=True):
        assert np.array_equal(actual, wanted)


def test_while_loops_take_the_steps_of_python():
    for device in (GuardedDevice(threads=1), NumpyDevice(numba=False), None):
        check_conditions(device)


@pytest.mark.slow
def test_while_loops_on_a_gpu(gpu):
    check_conditions(poisoned(gpu()))


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [True, False])
def test_a_long_scan_on_a_gpu_is_not_written_out(persistent, gpu, monkeypatch):
    if not persistent:
        monkeypatch.setattr("mokosh.engine.gpu.launches.persistent.MOST_TURNS", 100)
    x = Array(np.arange(5000))
    with Graph() as graph:
        found = scan(lambda total, x: (total + x, total), 0, x, reverse=True)
    Plan(graph, gpu(), keep=found).run(times=2)
    assert found[0].mem == x.mem.sum()
    assert np.array_equal(found[1].mem, x.mem.sum() - x.mem.cumsum())


@pytest.mark.parametrize("threads", [2, 5])
def test_threads_share_a_large_body(threads):
    def run(scanning, looping, h, w, x):
        def body(h, x):
            grown, _ = looping(lambda s: s[1] < 2, lambda s: (np.tanh(s[0] @ w), s[1] + 1), (h, 0))
            return grown + x, grown.sum()

        return scanning(body, h, x)

    h, w, x = normal((64, 96), (96, 96), (7, 96))
    device = GuardedDevice(threads=threads)
    found = compute(lambda *x: run(scan, while_loop, *x), h, w / 9, x, device=device)
    for actual, expected in zip(found, run(python_scan, python_while, h, w / 9, x), strict=True):
        assert_close(actual, expected, 1e-12)


def test_ctrl_c_ends_a_loop_that_never_would():
    limit = Array(np.inf)
    with Graph() as graph:
        count = while_loop(lambda n: n < limit, lambda n: n + 1, 0.0)
        again = while_loop(lambda n: n < limit + count, lambda n: n + 1, 0.0)
    plan = Plan(graph, NumpyDevice(threads=1), keep=[again])
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            plan.run()
    finally:
        signal.signal(signal.SIGINT, earlier)
    limit.mem = 10
    plan.run()
    assert again.mem == 20


@pytest.mark.parametrize("eager", [False, True])
def test_numbers_take_the_type_of_the_body_and_no_steps_give_empty_ys(eager):
    x = Array(np.ones((3, 2), "f4"))
    with Graph(eager=eager):
        (total, count), ys = scan(lambda c, x: ((c[0] + x[0], c[1] + 1), c[0]), (0, 0), x)
        first, none = scan(lambda c, x: (c + x, x > 0), x[0], x[:0])
    assert (total.dtype, count.dtype, ys.dtype) == ("f4", "i8", "f4")
    assert (first.shape, none.shape, none.dtype) == ((2,), (0, 2), bool)


def write_x(carry, x):
    x[0] = 1
    return carry, None


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: scan(lambda c, x: c, x[0], x), "must return a pair"),
        (lambda x: scan(lambda c, x: ((c, c), None), x[0], x), r"of the form \*"),
        (lambda x: scan(lambda c, x: (c + x, None), 0.0, x), r"float64\[\] in its carry"),
        (lambda x: scan(lambda c, x: (c > x, None), x[0], x), r"returns bool\[2\]"),
        (lambda x: scan(lambda c, x: (c, "y"), x[0], x), "y may hold .* not str"),
        (lambda x: scan(write_x, None, x), "must not write its x"),
        (lambda x: scan(write_x, None), "needs xs or a length"),
        (lambda x: scan(write_x, None, x, length=4), r"not \[3, 4\]"),
        (lambda x: scan(write_x, None, [1, 2]), "make it an ndarray"),
        (lambda x: scan(write_x, None, batch(np.ones(3), 2)), "swapaxes"),
        (lambda x: while_loop(lambda c: c > 0, lambda c: c - 1, x), "must be one value"),
        (
            lambda x: gradients(while_loop(lambda c: c < 9, lambda c: c + x[0, 0], 0.0), [x]),
            "Use scan",
        ),
    ],
)
def test_what_cannot_work_is_refused(eager, call, message):
    with Graph(eager=eager), pytest.raises(WorkflowError, match=message):
        call(Array(np.ones((3, 2))))


def test_nothing_reads_a_step_that_has_not_run_or_was_not_kept():
    x, state, leaked = Array(np.ones(3)), Array(1.0), []

    def body(carry, x):
        leaked.append(carry * x)
        state[...] = state + x
        return carry * state, None

    with Graph() as graph:
        with pytest.raises(WorkflowError, match="being recorded"):
            scan(lambda c, x: (c if x > 0 else -c, None), 1.0, x)
        last, _ = scan(body, x[0], x)
        for loss in (last, state * 2):
            with pytest.raises(WorkflowError, match="Make it a part of the carry"):
                gradients(loss, [x])
        later = leaked[-1] + 1
    with pytest.raises(WorkflowError, match="fused away"):
        Plan(graph, NumpyDevice(threads=1), keep=[later])


def test_a_gradient_is_right_when_what_the_loop_read_or_gave_is_written_later():
    def slopes(loop, x, w, mask):
        inputs = x * 1
        last, ys = loop(lambda h, x: (np.tanh(h * w * mask + x),) * 2, x[0], inputs)
        ys[1] = 0
        inputs[2] = 5
        mask[...] = False
        return gradients(ops.sum(last * ys) + ops.sum(inputs), [x, w])

    inputs = *normal((4, 3), (3,)), np.array([True, False, True])
    found = [
        compute(functools.partial(slopes, loop), *inputs, device=NumpyDevice(numba=False))
        for loop in (scan, python_scan)
    ]
    for actual, expected in zip(*found, strict=True):
        assert_close(actual, expected, 1e-12)


W = normal((4, 4), dtype="f4")[0]


def counting(loop, x):
    def step(carry, _):
        h, count = carry
        return (np.tanh(h @ W) * count, count + 1), h[:, ::-2]

    (h, _), ys = loop(step, (x[:, 0], np.float32(1)), length=3, reverse=True)
    return ys.mean(0) + ys[-1] * h[:, 1:3]


def in_two_loops(loop, x):
    def outer(h, rows):
        return loop(lambda h, column: (np.tanh(h + column[:, None]) @ W, h), h, rows.T)

    return loop(outer, x[:, 0], x.swapaxes(0, 1))[1][::2, 1:].transpose(2, 3, 0, 1)


def time_first(loop, x):
    steps = np.tanh(x.swapaxes(0, 1))
    return (steps.reshape(-1, 4)[:, 1:3] * 2).reshape(5, -1, 2)[::-1].swapaxes(0, 1)


@pytest.mark.parametrize("case", [counting, in_two_loops, time_first])
def test_scans_export_to_onnx_for_any_batch(case):
    (x,) = normal((3, 5, 4), dtype="f4")
    assert_close(through_onnx(functools.partial(case, scan), x), case(python_scan, x), 1e-5)


@pytest.mark.parametrize(
    "function", [lambda x: x - x[0], lambda x: x[::-1], lambda x: x @ x.T, lambda x: x.T[:, :3]]
)
def test_what_mixes_samples_is_not_exported(function):
    with pytest.raises(InputError, match="mixes a batch's samples"):
        through_onnx(function, W)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("mixed", "rows", "width", "threads"),
    [
        *((None, 50, 40, 3), (None, 7, 64, 2), (None, 3, 300, 2), (None, 1, 24, 1)),
        *(("mean", 20, 32, 2), ("flip", 20, 32, 2), ("transpose", 32, 32, 2)),
    ],
)
def test_threads_take_rows_through_all_the_steps_only_if_those_stand_apart(
    mixed, rows, width, threads
):
    mix = {None: np.sin, "mean": lambda h: h.mean(0), "flip": np.flipud, "transpose": np.transpose}

    def network(loop, x, w, b):
        def step(h, x):
            first, second = np.split(h @ w / 8 + b, 2, axis=1)
            return np.tanh(first + x) * sigmoid(second) + mix[mixed](h), h

        return loop(step, x[0], x)

    inputs = normal((5, rows, width), (width, 2 * width), (2 * width,))
    device, arrays = GuardedDevice(threads=threads), [*map(Array, inputs)]
    with Graph() as graph:
        found = with_gradients(network, scan, *arrays)
    (plan := Plan(graph, device, keep=found)).run()
    by_rows = sum(launch.name == f"scan_5x{rows}" for launch in plan.launches)
    assert by_rows == (2 if mixed is None and rows > 3 else 0)
    with Graph(eager=True):
        wanted = with_gradients(network, python_scan, *map(Array, inputs))
    for actual, expected in zip(found, wanted, strict=True):
        assert_close(actual.mem, expected.mem, 1e-11)
