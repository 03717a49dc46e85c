"""A model packs its weights once, and still follows every change to them."""

import numpy as np
import pytest
from support import GuardedDevice, assert_close

from mokosh import kernels as ops
from mokosh import units as u
from mokosh.engine import Array, Graph, NumpyDevice, Plan
from mokosh.engine.memory.steady import Steady, steady_as

X = np.random.default_rng(0).standard_normal((40, 12, 12, 16), dtype="f4")


@pytest.fixture
def model():
    layers = [u.Conv2d(32, 3), u.ReLU(), u.Conv2d(8, 2), u.Dense(40), u.Tanh(), u.Dense(3)]
    model = u.Model.from_layers(layers, X.shape[1:], device=NumpyDevice(threads=2))
    model.outputs(X), model.outputs(X[:5])
    return model


def large_weights(model):
    return [x for layer in model.layers for x in layer.weights().values() if x.size > 1000]


def check_against_numpy(model):
    """Reading the weights makes the model pack them again, so that comes last."""
    found = [model.outputs(X), model.outputs(X[:5])]
    model.save("now.safetensors")
    expected = u.Model.load("now.safetensors", device=NumpyDevice(numba=False)).outputs(X)
    assert_close(found[0], expected, 1e-4)
    assert_close(found[1], expected[:5], 1e-4)
    return expected


def by_assigning(w):
    w.mem = -w.mem


def by_a_view(w):
    w.mem[...] *= -1


def by_an_op(w):
    w *= -1


def by_numpy(w):
    np.from_dlpack(w)[...] *= -1


@pytest.mark.parametrize("change", [by_assigning, by_a_view, by_an_op, by_numpy])
def test_an_edit_is_followed(model, change):
    before = model.outputs(X)
    for w in large_weights(model):
        change(w)
        after = check_against_numpy(model)
        assert np.abs(after - before).max() > 0.01
        before = after
        model.outputs(X), model.outputs(X[:5])


def held_view(w):
    view = w.mem.reshape(-1)[::2]
    return lambda: np.negative(view, out=view)


def held_by_pytorch(w):
    return pytest.importorskip("torch").from_dlpack(w).neg_


def a_plan(w):
    with Graph() as graph:
        w *= -1
    return Plan(graph, NumpyDevice()).run


def traced_argument(w):
    traced = ops.trace(by_an_op)
    return lambda: traced(w)


def traced_closure(w):
    return ops.trace(lambda: by_an_op(w))


@pytest.mark.parametrize(
    "writer", [held_view, held_by_pytorch, a_plan, traced_argument, traced_closure]
)
def test_a_writer_that_was_made_earlier_is_followed(model, writer):
    changes = [writer(w) for w in large_weights(model)]
    for change in changes * 2:
        before = model.outputs(X)
        model.outputs(X[:5])
        change()
        assert np.abs(check_against_numpy(model) - before).max() > 0.01


def planned(steady, emit, device):
    with Graph() as graph:
        y = emit()
    with steady_as(steady):
        return Plan(graph, device, keep=[y]), y


def test_it_packs_once_for_all_sizes_and_again_only_after_a_look():
    w, device = Array(np.ones((300, 64), "f4")), NumpyDevice(threads=1)
    steady = Steady([w])
    xs = [Array(np.ones((rows, 300), "f4")) for rows in (24, 48)]
    (first, y), (second, _) = (planned(steady, lambda x=x: x @ w, device) for x in xs)
    assert [launch.name for launch in first.launches] == ["matmul_24x64x300"]
    (packed,), (shared,) = (plan.parts[0].preparation.results for plan in (first, second))
    assert packed is shared
    first.run()
    packed.mem *= 2  # which only packing again would undo
    first.run()
    assert (y.mem == 600).all()
    assert w.mem.sum() == 300 * 64
    first.run()
    assert (y.mem == 300).all()


def test_without_the_memory_it_packs_at_every_run(monkeypatch):
    monkeypatch.setenv("MOKOSH_MEMORY", "100kB")
    w, x = Array(np.ones((300, 64), "f4")), Array(np.ones((24, 300), "f4"))
    plan, y = planned(Steady([w]), lambda: x @ w, NumpyDevice(threads=1))
    plan.run()
    assert plan.launches[0].name == "pack_300x64"
    assert (y.mem == 300).all()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(36))
def test_products_by_packed_weights(seed):
    rng = np.random.default_rng(seed)
    m, n = rng.choice([2, 7, 33, 150, 700]), rng.choice([3, 17, 100, 391])
    depth = max(rng.choice([50, 515, 1025, 4500]), 4200 // n)
    dtype, isa = rng.choice(["f4", "f8"]), ["avx512", "avx2", "neon"][seed // 3 % 3]
    a, b = (rng.standard_normal(shape).astype(dtype) for shape in [(m, depth), (depth, n + 2)])
    x, w = Array(a), Array(b.T if seed % 2 else b)
    device = NumpyDevice(threads=int(rng.choice([1, 2, 5])), isa=isa)
    plan, y = planned(Steady([w]), lambda: x @ (w.T if seed % 2 else w)[:, 2:] + 1, device)
    plan.run(2)
    assert_close(y.mem, a.astype("f8") @ b[:, 2:] + 1, 1e-5)


def test_a_device_with_memory_of_its_own_packs_as_before():
    w, x = Array(np.ones((300, 64), "f4")), Array(np.ones((24, 300), "f4"))
    plan, y = planned(Steady([w]), lambda: x @ w, GuardedDevice())
    for value in (2, 3):
        w.mem = value
        plan.run()
        assert (y.mem == 300 * value).all()
