"""Kernels that follow each other within a GPU's groups: chains, and scans that are one launch."""

import numpy as np
import pytest
from chain_cases import (
    BY_ROWS,
    CHAINS,
    IN_ONE_GROUP,
    checked,
    planned,
    recurrent,
    with_small_groups,
)
from gpus import poisoned
from op_cases import over
from support import compute

from mokosh import kernels as ops
from mokosh.engine import Array
from mokosh.engine.gpu.loop import Repetition
from mokosh.engine.graph.layout import Layout
from mokosh.kernels.gpu.space import Space


def test_a_group_keeps_to_its_part_of_an_array_wherever_the_grain_says_so():
    rng, found = np.random.default_rng(0), set()
    for _ in range(2000):
        whole = Array.zeros(tuple(rng.choice([1, 2, 3, 4, 6], 3)))
        cuts = [slice(None), slice(None), slice(None, None, -1), slice(None, None, 2), slice(0, 1)]
        layout = whole.layout.sliced(tuple(cuts[at] for at in rng.integers(len(cuts), size=3)))
        layout = layout.permuted(rng.permutation(3)) if rng.random() < 0.3 else layout
        shape = tuple(n if n > 1 else int(rng.choice([1, 2])) for n in layout.shape)
        outer = sorted(rng.choice(3, rng.integers(1, 4), replace=False))
        inner = [at for at in range(3) if at not in outer]
        space = Space(shape, outer=outer, inner=inner).shared_out("outer")
        grain = space.grain(whole.seen_as(Layout.of(*layout)))
        places = layout.offset + np.tensordot(layout.strides, np.indices(shape), 1)
        parts = places.transpose(*outer, *inner).reshape(grain, -1) // (whole.size // grain)
        assert (parts == np.arange(grain)[:, None]).all()
        found.add(grain)
    assert len(found) > 10


@pytest.mark.sampled(8)
@over(CHAINS)
def test_chains_save_launches_and_change_no_bit(case, gpu, monkeypatch):
    values, launches = checked(case, poisoned(with_small_groups(gpu())))
    monkeypatch.setattr("mokosh.engine.gpu.device.chained", lambda kernels, _: kernels)
    apart, more = planned(case, with_small_groups(gpu()))
    assert [x.tobytes() for x in values] == [x.tobytes() for x in apart]
    assert len(launches) < len(more)


def scans_among(launches):
    assert not any(isinstance(launch.code, Repetition) for launch in launches)
    return [launch for launch in launches if launch.name.startswith("scan_")]


@pytest.mark.sampled(5)
@over(BY_ROWS)
def test_a_scan_of_independent_rows_is_one_launch_of_several_groups(case, gpu):
    scans = scans_among(checked(case, poisoned(with_small_groups(gpu())))[1])
    assert scans and all(launch.code.groups[0] > 1 for launch in scans)


@pytest.mark.slow
@over(IN_ONE_GROUP)
def test_a_small_scan_whose_rows_meet_is_one_launch_too(case, gpu):
    assert scans_among(checked(case, poisoned(with_small_groups(gpu())))[1])


@pytest.mark.slow
@over([recurrent("rows-meet", 100, 48, np.flipud), recurrent("large-weights", 2, 400)])
def test_a_scan_that_a_group_would_be_slow_at_is_launched_step_by_step(case, gpu):
    launches = checked(case, poisoned(gpu()))[1]
    assert sum(isinstance(launch.code, Repetition) for launch in launches) == 2


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "u8", "f4", "f8"])
def test_shuffles_carry_every_type(dtype, cuda_gpu):
    def reductions(x):
        return [ops.max(x, 1), ops.min(x, 0), ops.sum(x, 1), ops.sum(x), ops.sum(x[:, :3], 0)]

    x = np.random.default_rng(0).integers(-2, 100, (70, 150)).clip(0).astype(dtype)
    expected = [x.max(1), x.min(0), x.sum(1), x.sum(), x[:, :3].sum(0)]
    for got, wanted in zip(compute(reductions, x, device=cuda_gpu()), expected, strict=True):
        assert np.array_equal(got, wanted)
