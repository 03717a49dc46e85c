"""Advanced indexing, masks, `ufunc.at` and histograms, against numpy on every kind of device."""

import math
from contextlib import nullcontext

import numpy as np
import pytest
from exported import through_onnx
from gpus import like_a_large_gpu, poisoned
from support import GuardedDevice, assert_close, batch, compute, run_in_loop

from mokosh import kernels as ops
from mokosh.engine import (
    Array,
    Graph,
    MokoshError,
    NumpyDevice,
    OpUnit,
    Plan,
    WorkflowError,
    gradients,
)
from mokosh.kernels.ir.promotion import numpy_types

rng = np.random.default_rng(0)


def floats(*shape, dtype="f4"):
    return rng.standard_normal(shape).astype(dtype)


def ints(low, high, *shape, dtype="i8"):
    return rng.integers(low, high, shape).astype(dtype)


def changing(change):
    """A case that changes its first argument, which is then its result."""

    def function(x, *others):
        change(x, *others)
        return x

    return function


def setting(key):
    return changing(lambda x, value, *indices: x.__setitem__(key(*indices), value))


def at(ufunc, key=lambda i: i):
    return changing(lambda x, value, *indices: ufunc.at(x, key(*indices), value))


def with_nan(x):
    x.flat[::7] = np.nan
    return x


CUBE = floats(5, 6, 19)
CHECKER = np.indices((5, 6)).sum(0) % 3 == 0

GATHERS = {
    "small table": (lambda x, i: x[i[:, :5]] * 2 + 1, floats(40), ints(-40, 40, 37, 9)),
    "rows": (lambda x, i: x[i] - 1, floats(9, 37), ints(-9, 9, 4, 5, dtype="i1")),
    "rows of a large table": (lambda x, i: x[i], floats(2000, 70), ints(0, 2000, 21, dtype="u2")),
    "aligned rows": (lambda x, i: x[i, 4:], floats(9, 12), ints(0, 9, 5)),
    "rows that are not aligned": (lambda x, i: x[i, :4], floats(9, 7), ints(0, 9, 5)),
    "columns": (lambda x, i: x[:, i], floats(7, 11, dtype="f8"), ints(0, 11, 21, dtype="u8")),
    "bools": (lambda x, i: x[i], floats(30) > 0, ints(0, 30, 43, dtype="i4")),
    "two together": (lambda x, i, j: x[:, i[:, None], j], CUBE, ints(-6, 6, 3), ints(0, 19, 4)),
    "two apart": (lambda x, i, j: x[i, 1::2, None, j], CUBE, ints(0, 5, 7), ints(0, 19, 7)),
    "a number is one of them": (lambda x, j: x[2, :, j], CUBE, ints(0, 19, 7)),
    "an empty ellipsis parts them": (lambda x, j: x[:, j, ..., j], CUBE, ints(0, 6, 7)),
    "a view": (lambda x, i: x.T[::-2, i][1:], CUBE, ints(0, 6, 3)),
    "one index": (lambda x: x[np.argmax(x[:, 0, 0])], CUBE),
    "computed": (lambda x, i: x[(i * 2 + 1).reshape(3, 7)], floats(40), ints(0, 20, 21)),
    "a label a row": (lambda x, i: x[np.arange(9), i], floats(9, 4), ints(0, 4, 9)),
    "constants": (lambda x: x[[3, -1, 3], :, [[0], [7]]], CUBE),
    "even constants": (lambda x: x[np.ix_([4, 2, 0], [1, 2], [3, 9])], CUBE),
    "a diagonal": (lambda x: x[range(5), range(5)], CUBE),
    "a constant mask": (lambda x: x[CHECKER, 2:5], CUBE),
    "complex": (lambda x, i: x[i], floats(9) * 1j, ints(0, 9, 5)),
    "a lone bool": (lambda x: x[1, True, 2:], CUBE),
    "take": (lambda x, i: np.take(x, i, axis=-2), CUBE, ints(-6, 6, 2, 3)),
    "take, wrapped": (lambda x, i: x.take(i, mode="wrap"), CUBE, ints(-2000, 2000, 9)),
    "take, clipped": (lambda x, i: np.take(x, i, 1, mode="clip"), CUBE, ints(-9, 9, 9)),
    "along": (lambda x, i: np.take_along_axis(x, i, 1), CUBE, ints(-6, 6, 5, 2, 19)),
    "along, broadcast": (lambda x, i: np.take_along_axis(x[:1], i, 2), CUBE, ints(0, 19, 3, 1, 4)),
    "choose": (lambda i, x: np.choose(i, [x, 2, x[0]]), ints(0, 3, 4, 9), floats(4, 9)),
    "choose from rows": (lambda i, x: np.choose(i, x), ints(0, 20, 9), floats(20, 9)),
    "repeat and delete": (lambda x: np.delete(np.repeat(x, [2, 0, 1, 3, 1], 0), [1, 5], 0), CUBE),
}


def through_rows(x):
    i = np.argmax(x[:, 0])
    x[i] += 1
    x[i][2] = 5
    row = x[i - 1]
    row *= 2
    row[:2] = 0
    return x


SCATTERS = {
    "through rows": (through_rows, floats(4, 5)),
    "set": (setting(lambda i: i), floats(50), floats(300), ints(-50, 50, 300)),
    "set a few": (setting(lambda i: i), floats(50), floats(9, dtype="f8"), ints(0, 4, 9)),
    "set rows": (setting(lambda i: i), floats(20, 37), floats(45, 37), ints(0, 20, 45)),
    "set columns": (setting(lambda i: (..., i)), CUBE, floats(6, 1), ints(0, 19, 40)),
    "set two": (setting(lambda i: (i, slice(1, 3), i)), CUBE, floats(7, 2), ints(0, 5, 7)),
    "set constants": (setting(lambda: ([3, 0, 1], 2)), CUBE, floats(19)),
    "set by a constant mask": (setting(lambda: CHECKER), CUBE, floats(10, 1)),
    "set in a view": (
        changing(lambda x, i: x.T[::-1].__setitem__((i, 1), 7)),
        ints(0, 9, 4, 6, dtype="i2"),
        ints(0, 6, 3),
    ),
    "set from itself": (  # older numpy reads an index that it has already overwritten
        changing(lambda x: x.__setitem__(x if isinstance(x, Array) else x.copy(), x[::-1])),
        rng.permutation(70),
    ),
    "set from its own values": (
        changing(lambda x, i: x.__setitem__(i, x[:70] * 2)),
        floats(99),
        ints(0, 99, 70),
    ),
    "add once": (changing(lambda x, i: x.__setitem__(i, x[i] + 1)), floats(9), ints(0, 9, 40)),
    "put": (changing(lambda x, i, v: np.put(x.T, i, v)), CUBE, ints(-570, 570, 9), floats(4)),
    "put along": (
        changing(lambda x, i, v: np.put_along_axis(x, i, v, 1)),
        CUBE,
        ints(0, 6, 5, 3, 19),
        floats(5, 3, 19),
    ),
    "add, small table": (at(np.add), floats(7), floats(3001), ints(-7, 7, 3001)),
    "add, large table": (at(np.add), floats(900), floats(1500), ints(0, 900, 1500)),
    "add doubles": (at(np.add), floats(99, dtype="f8"), floats(99, dtype="f8"), ints(0, 9, 99)),
    "add rows, small table": (at(np.add), floats(3, 19), floats(99, 19), ints(0, 3, 99)),
    "add rows, large table": (at(np.add), floats(300, 33), floats(1100, 33), ints(0, 99, 1100)),
    "add in a grid": (at(np.add, lambda i: (i, i[::-1])), floats(3, 4), floats(), ints(0, 3, 200)),
    "subtract": (at(np.subtract), ints(0, 9, 99), ints(-(2**50), 2**50, 99), ints(0, 20, 99)),
    "add bytes": (at(np.add), *(ints(0, 99, 99, dtype="u1") for _ in range(3))),
    "add bools": (at(np.add), floats(4) > 9, floats(99) > 1, ints(0, 3, 99)),
    "multiply": (at(np.multiply), floats(9), floats(50), ints(0, 9, 50)),
    "maximum": (at(np.maximum), floats(60), with_nan(floats(70)), ints(0, 60, 70)),
    "maximum, small table": (at(np.maximum), floats(5), floats(200), ints(0, 4, 200)),
    "minimum": (at(np.minimum), *(floats(70, dtype="f8") for _ in "ab"), ints(0, 30, 70)),
    "minimum of integers": (at(np.minimum), ints(-9, 9, 70), ints(-9, 9, 70), ints(0, 30, 70)),
    "add infinities": (
        at(np.add),
        floats(80),
        np.array([np.inf, -np.inf, np.nan, 1e30, 1, -1e-30, 0] * 7, "f4"),
        ints(0, 30, 49),
    ),
}


def bounce(v, hit):
    v[hit, 0] *= -1
    v[~hit] += 1
    v[hit] /= np.linalg.norm(v[hit], axis=1)[:, None]
    return v


def logarithms(y, x, z):
    y[x > 0] = np.log(x[x > 0]) * z[x > 0]
    return y


def of_that_moment(x, mask):
    picked = x[mask]
    x[...], mask[...] = 0, ~mask
    return picked.sum()


def statistics(x):
    picked = x[~np.isnan(x)]
    return picked.sum(), picked.mean(), picked.max(), picked.min(), picked.var(), picked.std(ddof=1)


def by_picked_indices(y, table, i):
    fits = i < 9
    y[fits] = table[i[fits]]
    np.add.at(table, i[fits], y[fits])
    return y, table


def twice_picked(x, labels, known):
    x[known, labels[known]] -= 1
    rows = x[known]
    rows[rows < 0] *= 2
    return x, rows[labels[known] > 1].sum(0), np.average(rows, 0, labels[known] + 1)


MASKS = {
    "twice picked": (twice_picked, floats(19, 4, dtype="f8"), ints(0, 4, 19), floats(19) > 0),
    "set": (changing(lambda x: x.__setitem__(x < 0, 0.5)), CUBE),
    "set a row": (setting(lambda m: m), CUBE, floats(19), floats(5, 6) > 0),
    "set columns": (setting(lambda m: (0, slice(None), m)), CUBE, floats(6), floats(19) > 0),
    "complex": (setting(lambda m: m), floats(9) * 1j, floats(), floats(9) > 0),
    "bounce": (bounce, floats(21, 3), floats(21) > 0),
    "logarithms": (logarithms, floats(33), floats(33), floats(33)),
    "of that moment": (of_that_moment, floats(33), floats(33) > 0),
    "statistics": (statistics, with_nan(floats(9, 11))),
    "a centre": (lambda x, k: x[k == 1].mean(axis=0), floats(50, 3), ints(0, 3, 50)),
    "all of rows": (lambda x, m: (x[:, m].var(), x[:, m].max(1)), floats(4, 9), floats(9) > 0),
    "any and all": (lambda x: ((x[x > 0] < 0).any(), (x[x > 0] > 0).all()), floats(20)),
    "picked indices": (by_picked_indices, floats(30), floats(9), ints(0, 14, 30)),
}

ON_EDGES = np.concatenate([np.linspace(-1.1, 2.3, 18), floats(200), [np.nan]])
ON_EDGES = np.hstack([*(np.nextafter(ON_EDGES, side) for side in (-9, ON_EDGES, 9)), np.inf])
FINITE = ON_EDGES[np.abs(ON_EDGES) <= 2.3]


def tally(values, groups):
    bins = np.clip(np.floor((values + 4) * 8), 0, 63).astype(np.int64)
    return np.bincount(bins, minlength=64), np.bincount(groups, np.abs(values), minlength=100)


COUNTS = {
    "tally": (tally, floats(20_001, dtype="f8"), ints(0, 100, 20_001)),
    "long result": (lambda i: np.bincount(i.ravel(), minlength=700), ints(0, 700, 9, 11)),
    "picked": (lambda i: np.bincount(i[i >= 0], minlength=5), ints(-3, 5, 99, dtype="i1")),
    "a range": (lambda x: np.histogram(x, 17, (-1.1, 2.3)), ON_EDGES),
    "a range of float32": (lambda x: np.histogram(x, 17, (-1.1, 2.3)), ON_EDGES.astype("f4")),
    "no range": (lambda x: np.histogram(x, 17), np.maximum(FINITE, -1.1)),
    "no range of float32": (lambda x: np.histogram(x, 7, density=True), floats(30, 9)),
    "integers": (lambda x, w: np.histogram(x, 6, weights=w), ints(0, 13, 99), floats(99)),
    "one value": (lambda x: np.histogram(x, 3), np.ones(5)),
    "few edges": (lambda x: np.histogram(x, [-1.1, 0, 0, 0.1, 2.3]), ON_EDGES),
    "many edges": (lambda x, e: np.histogram(x, e), ON_EDGES, np.linspace(-1.1, 2.3, 35)),
    "two axes": (lambda x, y: np.histogram2d(x, y, (3, 4), density=True), floats(300), floats(300)),
}

FAMILIES = {"gathers": GATHERS, "scatters": SCATTERS, "masks": MASKS, "counts": COUNTS}


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def check(cases, device):
    """With no device, ops compute at once."""
    with Graph() if device else nullcontext() as graph, numpy_types():
        found = {name: listed(f(*map(Array, inputs))) for name, (f, *inputs) in cases.items()}
    if device:
        Plan(graph, device, keep=[x for results in found.values() for x in results]).run()
    for name, (function, *inputs) in cases.items():
        with np.errstate(all="ignore"):
            expected = listed(function(*(np.array(x) for x in inputs)))
        for actual, wanted in zip(found[name], expected, strict=True):
            assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype), name
            if wanted.dtype.kind == "f":
                tolerance = 200 * np.finfo(wanted.dtype).eps
                np.testing.assert_allclose(actual.mem, wanted, tolerance, tolerance, err_msg=name)
            else:
                np.testing.assert_array_equal(actual.mem, wanted, name)


@pytest.mark.parametrize("family", FAMILIES)
def test_cpu_kernels_give_numpys_values(family):
    device = GuardedDevice(threads=1)
    check(FAMILIES[family], device)
    device.check()


@pytest.mark.parametrize("family", FAMILIES)
def test_references_give_numpys_values_in_a_plan_and_at_once(family):
    check(FAMILIES[family], NumpyDevice(numba=False))
    check(FAMILIES[family], None)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_opencl_gives_numpys_values(opencl, family):
    check(FAMILIES[family], poisoned(like_a_large_gpu(opencl())))


@pytest.mark.slow
def test_cuda_gives_numpys_values(cuda_gpu):
    names = ["a view", "aligned rows", "rows that are not aligned", "set", "minimum", "subtract"]
    names += ["add, small table", "add infinities"]
    check({x: (GATHERS | SCATTERS)[x] for x in names}, poisoned(cuda_gpu()))


def test_threads_share_the_work_and_keep_the_order():
    many = ints(0, 500, 3000)
    cases = {
        "elements": (lambda x, i: x[i], floats(500), ints(0, 500, 30_001)),
        "rows": (lambda x, i: x[i], floats(500, 70), many),
        "set rows": (setting(lambda i: i), floats(500, 70), floats(3000, 70), many),
        "set columns": (setting(lambda i: (..., i)), floats(14, 500), floats(14, 3000), many),
        "add rows": (at(np.add), floats(500, 70), floats(3000, 70), many),
        "tally": (tally, floats(50_001, dtype="f8"), ints(0, 100, 50_001)),
    }
    device = GuardedDevice(threads=3, isa="avx2")
    check(cases, device)
    device.check()


def long_sums_are_accurate(device):
    values, indices = np.full(200_000, 0.1, "f4"), ints(0, 2, 200_000)
    exact = np.bincount(indices) * float(values[0])
    for size in (2, 100_000):
        sums = compute(at(np.add), np.zeros(size, "f4"), values, indices, device=device)
        assert_close(sums[:2], exact, 1e-6 if size == 2 else 2e-7)


def test_long_sums_are_accurate_on_the_cpu():
    long_sums_are_accurate(GuardedDevice(threads=1))
    long_sums_are_accurate(NumpyDevice(numba=False))


@pytest.mark.slow
def test_long_sums_are_accurate_on_a_gpu(opencl):
    long_sums_are_accurate(opencl())
    values = floats(5000, dtype="f8") * 10.0 ** ints(-9, 9, 5000)
    indices = ints(0, 3, 5000)
    sums = compute(at(np.add), np.zeros(9000), values, indices, device=opencl())
    exact = [math.fsum(values[indices == at]) for at in range(3)]
    np.testing.assert_allclose(sums[:3], exact, rtol=1e-15)


def plan_of(function, *inputs, device=None):
    with Graph() as graph, numpy_types():
        results = listed(function(*inputs))
    return Plan(graph, device or NumpyDevice(threads=1), keep=results), results


def test_a_tally_is_one_pass_that_stores_nothing_large():
    plan, _ = plan_of(tally, *map(Array, COUNTS["tally"][1:]))
    assert [launch.name for launch in plan.launches if "20001" in launch.name] == ["tally_20001"]
    assert plan.arena_bytes < 4096


def test_cheap_indices_that_two_tallies_share_are_not_stored():
    def means(x):
        bins = np.clip(x * 4, 0, 9).astype(int)
        return np.bincount(bins, x, minlength=10) / np.bincount(bins, minlength=10)

    x = rng.random(100_001) * 3
    plan, (found,) = plan_of(means, Array(x))
    plan.run()
    assert plan.arena_bytes < 4096
    assert_close(found.mem, means(x), 1e-12)


def test_a_scatter_in_place_is_one_kernel_over_its_indices():
    function, *inputs = SCATTERS["set"]
    plan, _ = plan_of(function, Array.zeros(10**6), *map(Array, inputs[1:]))
    assert [launch.name for launch in plan.launches] == ["scatter_set_300"]


def safe_log(x, w):
    return w * np.log(x[x > 0]).mean() + (w * np.sqrt(x[x > 0])).sum()


def scale_picked(x, w):
    y = x * 1
    y[y > 0] *= w
    return y


def on_a_copy(function):
    return lambda x, value, *indices: function(x * 1, value, *indices)


def doubles(*shape):
    return floats(*shape, dtype="f8")


SLOPES = {
    "gather": (lambda x, i, j: x[1:, i, None, j], [doubles(3, 4, 5)], [ints(-4, 4, 7)] * 2),
    "along": (lambda x, i: np.take_along_axis(x, i, 0), [doubles(3, 4)], [ints(0, 3, 5, 4)]),
    "even constants": (lambda x: x[[4, 2, 0]], [doubles(5, 2)], []),
    "set": (on_a_copy(setting(lambda i: i)), [doubles(5, 2), doubles(9, 1)], [ints(0, 4, 9)]),
    "set in a view": (
        on_a_copy(setting(lambda i: (slice(1, None), i))),
        [doubles(3, 5), doubles(2, 6)],
        [ints(0, 4, 6)],
    ),
    **{
        ufunc.__name__: (on_a_copy(at(ufunc)), [doubles(5), doubles(9)], [ints(0, 4, 9)])
        for ufunc in (np.add, np.subtract, np.maximum, np.minimum)
    },
    "multiply": (
        on_a_copy(at(np.multiply)),
        [doubles(4), np.array([0, 2, 3, 0, 0, 5, 6.0])],
        [np.array([0, 0, 0, 1, 1, 2, 2])],
    ),
    "bincount": (lambda w, i: np.bincount(i, w, minlength=4), [doubles(9)], [ints(0, 4, 9)]),
    "histogram": (
        lambda w, i: np.histogram(i, 3, (0, 5), weights=w, density=True)[0],
        [doubles(9) + 3],
        [ints(0, 9, 9)],
    ),
    "unpicked NaN": (safe_log, [doubles(9), doubles()], []),
    "picked, in place": (scale_picked, [doubles(9), doubles()], []),
}


@pytest.mark.parametrize("name", SLOPES)
def test_gradients_match_finite_differences(name):
    function, variables, indices = SLOPES[name]
    weights = np.random.default_rng(1).standard_normal(np.shape(function(*variables, *indices)))

    def loss(*arguments):
        return (function(*arguments) ** 2 * weights).sum()

    def slopes(*arrays):
        return gradients(loss(*arrays), arrays[: len(variables)])

    found = compute(slopes, *variables, *indices, device=NumpyDevice(numba=False))
    for x, slope in zip(variables, found, strict=True):
        for place in np.ndindex(x.shape):
            sides, middle = [], x[place]
            for step in (1e-6, -1e-6):
                x[place] = middle + step
                sides.append(loss(*variables, *indices))
            x[place] = middle
            assert slope[place] == pytest.approx((sides[0] - sides[1]) / 2e-6, rel=1e-5, abs=1e-5)


def test_a_gathers_gradient_has_a_gradient():
    def function(x, indices):
        (slope,) = gradients((x[indices] ** 3).sum(), [x])
        return gradients(slope.sum(), [x])[0]

    x, indices = doubles(4), ints(0, 4, 9)
    found = compute(function, x, indices, device=NumpyDevice(numba=False))
    assert_close(found, 6 * x * np.bincount(indices, minlength=4), 1e-12)


def test_a_batchs_padding_is_not_counted_checked_or_written():
    scores, labels = floats(6, 4), np.array([3, 0, 3, 1, 99, -99])

    def function(x, y, table):
        loss = x[np.arange(6), y].sum() + table[y].mean()
        slopes = gradients(loss, [x, table])
        table[y] = x[:, 0]
        last = x[[-1]]
        return loss, *slopes, table, np.bincount(y, minlength=4), last, x[x > 0].mean()

    found = compute(function, batch(scores, 4), batch(labels, 4), np.ones(4, "f4"))
    x, y = scores[:4], labels[:4]
    table = np.ones(4, "f4")
    table[y] = x[:, 0]
    by_x = np.vstack([np.eye(4)[y], np.zeros((2, 4))])
    wanted = x[range(4), y].sum() + 1, by_x, np.bincount(y) / 4, table, np.bincount(y), x[-1:]
    for actual, expected in zip(found, [*wanted, x[x > 0].mean()], strict=True):
        assert_close(actual, expected, 1e-6)


def out_of_range_is_an_error(device, function, bad):
    x, indices = Array(np.arange(5.0)), Array(np.zeros(40, int))
    plan, _ = plan_of(function, x, indices, device=device)
    plan.run()
    indices.map_write()[17] = bad
    with pytest.raises(IndexError, match=r"test_indexing_by_arrays.py, line \d+") as caught:
        plan.run(3)
    assert isinstance(caught.value, MokoshError)
    indices.map_write()[17] = 4
    plan.run()


RUN_TIME_ERRORS = [
    (lambda x, i: x[i], 5),
    (lambda x, i: x[i], -6),
    (lambda x, i: gradients(x[i].sum(), [x])[0], 2**40),
    (changing(lambda x, i: x.__setitem__(i, 1)), 2**62),
    (changing(lambda x, i: np.add.at(x, i, 1)), -(2**63)),
    (lambda x, i: np.bincount(i, minlength=5), -1),
    (lambda x, i: np.choose(i, [1, 2, 3, 4, 5]), -1),
]


@pytest.mark.parametrize("numba", [True, False])
def test_an_index_out_of_range_is_an_error_of_that_run_alone(numba):
    device = GuardedDevice(threads=1, numba=numba)
    for function, bad in RUN_TIME_ERRORS:
        out_of_range_is_an_error(device, function, bad)
    device.check()
    out_of_range_is_an_error(NumpyDevice(threads=1, numba=numba), *RUN_TIME_ERRORS[0])


@pytest.mark.slow
def test_an_index_out_of_range_is_an_error_on_a_gpu(opencl):
    for function, bad in RUN_TIME_ERRORS[::3]:
        out_of_range_is_an_error(opencl(), function, bad)


def test_a_workflow_stops_at_an_index_out_of_range():
    class Walk(OpUnit):
        def initialize(self):
            self.visits, self.place = Array.zeros(3, "i8"), Array([0])

        def emit(self):
            np.add.at(self.visits, self.place, 1)
            self.place += 1

    walk = Walk()
    run_in_loop(walk, steps=3, save=False)
    assert walk.visits.mem.tolist() == [1, 1, 1]
    with pytest.raises(IndexError, match="axis 0 with size 3"):
        run_in_loop(Walk(), steps=4, save=False)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[x > 0] + x[x > 1], "masks differ"),
        (lambda x: x[x > 9].max(), "picks nothing"),
        (lambda x: np.bincount(x.astype(int), minlength=3), "raise minlength"),
        (lambda x: np.histogram(1 / x)[0], "must be finite"),
    ],
)
def test_what_only_a_run_can_find_is_an_error(function, message):
    plan, _ = plan_of(lambda x: function(x).sum(), Array(np.arange(5.0)))
    with pytest.raises(ValueError, match=message):
        plan.run()


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x[[0, 5]], IndexError, "index 5 is out of bounds for axis 0 with size 5"),
        (lambda x: x[0, [-4]], IndexError, "index -4 is out of bounds for axis 1 with size 3"),
        (lambda x: x[x], IndexError, "astype"),
        (lambda x: x[[0], [0], [0]], IndexError, "too many"),
        (lambda x: x[[0, 1], [0, 1, 2]], IndexError, "do not broadcast"),
        (lambda x: x[x[0] > 0], IndexError, "does not match"),
        (lambda x: x.__setitem__([0, 1], x), WorkflowError, "do not broadcast"),
        (lambda x: len(x[x > 0]), WorkflowError, "np.where"),
        (lambda x: x[np.argmax(x[:, 0])][1:].fill(0), WorkflowError, "read-only"),
        (lambda x: x[x > 0].shape, WorkflowError, "mask.sum"),
        (lambda x: x[x[:, 0] > 0] @ x[0], WorkflowError, "np.matmul"),
        (lambda x: x[x > 0][0], WorkflowError, "taking some"),
        (lambda x: x.__setitem__(x > 0, x[0]), WorkflowError, "matching"),
        (lambda x: np.sort(x[x > 0]), WorkflowError, "np.sort"),
        (lambda x: np.bincount(x[0].astype(int)), WorkflowError, "minlength"),
        (lambda x: np.add.at(np.zeros(3), x.astype(int), x), WorkflowError, "like=x"),
    ],
)
def test_what_cannot_be_recorded_is_refused_at_the_users_line(function, error, message):
    with Graph(), pytest.raises(error, match=f"test_indexing_by_arrays.py, line .*{message}"):
        function(Array(floats(5, 3)))


def take_counts_from_the_end(device):
    def function(x, indices):
        rows = ops.take(x, indices)
        return rows, *gradients(ops.sum(rows), [x])

    indices = np.array([-1, -3, -9, 7, 1], "i1")
    rows, slope = compute(function, np.array([10, 20, 30], "f4"), indices, device=device)
    assert (rows.tolist(), slope.tolist()) == ([30, 10, 10, 30, 20], [2, 1, 2])


@pytest.mark.parametrize("numba", [True, False])
def test_take_counts_from_the_end_and_gives_the_nearest_row(numba):
    take_counts_from_the_end(GuardedDevice(threads=1, numba=numba))


@pytest.mark.slow
def test_take_counts_from_the_end_on_a_gpu(opencl):
    take_counts_from_the_end(opencl())


def test_gathers_have_an_onnx_form_for_any_batch():
    def function(x, i, table):
        best = np.take_along_axis(x, i, 1)
        return best + table[i] + x[:, [2, 0, 0]][:, :2] + x[np.arange(len(x.mem)), i[:, 0]][:, None]

    def plain(x, i):
        return function(*(Array(values) for values in (x, i, table))).mem

    table, inputs = floats(4), (floats(3, 4), ints(-4, 4, 3, 2))
    found = through_onnx(lambda x, i: function(x, i, Array(table)), *inputs)
    assert_close(found, plain(*inputs), 1e-6)
