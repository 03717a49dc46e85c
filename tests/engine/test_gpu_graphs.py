"""A CUDA graph's edges are the true dependencies, and the stand-in uses the room they leave."""

import itertools

import numpy as np
import pytest
from gpus import STAND_INS, open_gpu
from support import assert_close

from mokosh import kernels as ops
from mokosh.engine import Array, Graph, Plan
from mokosh.engine.gpu import cuda
from mokosh.engine.gpu.launches.dependencies import Footprint, dependencies


def ancestors_of(edges):
    found = []
    for earlier in edges:
        found.append(set(earlier).union(*(found[at] for at in earlier)))
    return found


def must_keep_order(first, second):
    if first is None or second is None:
        return True
    if first.exclusive is not None and first.exclusive == second.exclusive:
        return True
    return any(
        set(written) & set(other)
        for a, b in ((first, second), (second, first))
        for written in a.writes
        for other in (*b.reads, *b.writes)
    )


def test_the_edges_are_the_fewest_that_keep_every_conflict_in_order():
    rng = np.random.default_rng(0)

    def spans(count):
        return [range(x, x + rng.integers(0, 6)) for x in rng.integers(0, 90, count)]

    for _ in range(50):
        footprints = [
            Footprint(spans(2), spans(1), "counter" if x < 0.15 else None) if x < 0.95 else None
            for x in rng.random(30)
        ]
        conflicts = [
            [at for at in range(n) if must_keep_order(footprints[at], later)]
            for n, later in enumerate(footprints)
        ]
        edges = dependencies(footprints)
        ancestors = ancestors_of(edges)
        assert ancestors == ancestors_of(conflicts)
        for earlier in edges:
            assert not any(a in ancestors[b] for a, b in itertools.permutations(earlier, 2))


def two_branches(device):
    """Returns the states after some steps, and what numpy gives."""
    rng = np.random.default_rng(0)
    expected = [rng.standard_normal((6, 12), np.float32), rng.standard_normal((6, 12), np.float32)]
    weights = [rng.standard_normal(x, np.float32) / 4 for x in [(12, 32), (32, 12)] * 2]
    states, (a, b, c, d) = [*map(Array, expected)], map(Array, weights)
    with Graph() as graph:
        hidden = [ops.tanh(states[0] @ a), ops.tanh(states[1] @ c)]
        new = [hidden[0] @ b, hidden[1] @ d]
        states[0] += new[1] / 8
        states[1] -= new[0] / 8
    plan = Plan(graph, device)
    plan.run(8)
    plan.run(4)
    for _ in range(12):
        new = [np.tanh(expected[n] @ weights[2 * n]) @ weights[2 * n + 1] for n in range(2)]
        expected = [expected[0] + new[1] / 8, expected[1] - new[0] / 8]
    return np.stack([x.mem for x in states]), np.stack(expected)


@pytest.fixture
def apart(stand_in, monkeypatch):
    """A device on which every kernel has a launch of its own."""
    from mokosh.engine.gpu import device, source

    monkeypatch.setattr(device, "merge", lambda kernels, _: [*map(source.Routine, kernels)])
    return open_gpu(STAND_INS[0])


def test_branches_overlap_and_give_the_right_values(apart, monkeypatch):
    graphs = []
    monkeypatch.setattr(
        cuda, "dependencies", lambda x: graphs.append(dependencies(x)) or graphs[-1]
    )
    assert_close(*two_branches(apart), 1e-5)
    assert any(len(before) < at for at, before in enumerate(ancestors_of(graphs[0])))


@pytest.mark.parametrize("forgotten", ["reads", "writes"])
def test_the_stand_in_shows_up_a_missing_edge(forgotten, apart, monkeypatch):
    def careless(footprints):
        return dependencies([x._replace(**{forgotten: []}) for x in footprints])

    monkeypatch.setattr(cuda, "dependencies", careless)
    assert not np.allclose(*two_branches(apart), atol=1e-3)


def test_two_launches_of_a_function_that_counts_its_groups_never_overlap(stand_in):
    device, sums, plans = open_gpu(STAND_INS[0]), [], []
    for _ in range(2):
        with Graph() as graph:
            sums.append(ops.sum(Array.zeros((9000, 8)), 0))
        plans.append(Plan(graph, device, keep=sums[-1:]))
    with device.active():
        bound = [
            device.bind(launch.code, {x: x.storage.buffer for x in launch.arrays})
            for plan in plans
            for launch in plan.launches
        ]
    assert dependencies([x.footprint for x in bound]) == [[], [0]]
    assert dependencies([x.footprint._replace(exclusive=None) for x in bound]) == [[], []]
