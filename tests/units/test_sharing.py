"""A Trainer's passes as jobs, done in this process. test_cluster.py shows that slaves agree."""

import numpy as np
import pytest
from support import assert_close
from trainers import Crash, hook, simple, timeless

from mokosh import units as u
from mokosh.engine import MokoshError, Slave
from mokosh.engine.workflow.jobs import Executor, use_executor
from mokosh.loaders import FullBatchLoader, open_dataset
from mokosh.loaders.datasets.catalog import SYSTEM_FOLDER
from mokosh.units.training.sharing import Sharing


def shared(trainer, shards=4, steps=2, **options):
    use_executor(trainer, Executor(Sharing(True, shards, steps, **options)))
    return trainer


def network(*monitors, **options):
    layers = [u.Dense(8), u.BatchNorm(), u.Dropout(0.2), u.Dense(3)]
    solver = u.AdamW(0.01, schedule=u.Cosine())
    return simple(u.F1(), *monitors, **{"layers": layers, "solver": solver} | options)


def test_one_shard_trains_as_one_process_does():
    options = {"loader": {"dtype": "float64"}, "batch": u.Cycle([16, 30])}
    plain, alone = network(**options), shared(network(**options), shards=1, steps=3)
    expected, found = plain.run(save=False), alone.run(save=False)
    for key in ("Dense1/weights", "BatchNorm/variance", "Dense2/bias"):
        assert_close(alone.weights()[key], plain.weights()[key], 1e-7)
    assert found["test"]["f1"] == expected["test"]["f1"] and alone.progress() == plain.progress()


def test_each_job_follows_the_schedule_through_its_round():
    places = set()
    solver = u.SGD(schedule=lambda step, *_: step)
    trainer = shared(simple(solver=solver, epochs=1), steps=2, inner_lr_factor=1)
    trainer.prepare(save=False)
    wake = solver.wake
    solver.wake = lambda: wake() or places.add(tuple(np.rint(solver._tables[0].mem[:2] / 0.01)))
    trainer.run()
    assert places == {(0, 4), (8, 12)}


def test_jobs_are_sized_by_the_slaves_power():
    class Uneven(Executor):
        def slaves(self, unit):
            slow, fast = Slave("slow"), Slave("fast")
            slow.power, fast.power = 0.5, 1.5
            for slave in (slow, fast):
                slave.record(unit.job_policy().kind, slave.power * 16 * 4, 0.75)
            return [slow, fast]

        def work(self, unit):
            sizes.append([len(job["indices"]) for _, job in unit.waiting])
            super().work(unit)

    sizes, trainer = [], simple(epochs=1000)
    use_executor(trainer, Uneven(Sharing()))
    trainer.subscribe(lambda event: event.kind == "epoch" and trainer.finish_early())
    trainer.run(save=False)
    assert sizes[:2] == [[32, 96], [32, 82]]


def test_a_slaves_speed_is_measured_afresh_every_two_minutes(monkeypatch):
    slave, speeds = Slave(""), []
    for now, seconds in [(0, 9), (1, 1), (60, 3), (125, 5)]:
        monkeypatch.setattr("time.monotonic", lambda now=now: now)
        slave.record("steps", 10, seconds)
        speeds.append(slave.speed("steps"))
    assert speeds == [10 / 9, 10, 5, 2]


def test_it_resumes_between_rounds_with_or_without_slaves():
    def crash(now):
        if now.step >= 25:
            raise Crash

    whole = timeless(shared(network()).run(save=False))
    for out in ("a", "b"):
        with pytest.raises(Crash):
            shared(network(hook("after_step", crash))).run(out=out, snapshot_seconds=0)
    assert timeless(shared(network()).run(out="a", resume=True)) == whole
    epochs = network().run(out="b", resume=True)["epochs"]
    assert [epoch["train"]["samples"] for epoch in epochs] == [242] * 3


LAST_STEPS = 114 / (4 * 16)  # in each job of an epoch's second round


@pytest.mark.parametrize(
    ("solver", "options", "momentum"),
    [
        (lambda: u.SGD(0.01), {}, 1 - (3 * 32**2 + 18**2) / 114**2),
        (lambda: u.SGD(0.01, 0.8), {}, 0.85 * (1 - 0.8**LAST_STEPS)),
        (lambda: u.AdamW(betas=(0.7, 0.99)), {}, 0.85 * (1 - 0.7**LAST_STEPS)),
        (lambda: u.AdamW(), {"outer_momentum": 0.6}, 0.6),
    ],
    ids=["no momentum", "momentum", "betas", "given"],
)
def test_the_outer_momentum_allows_for_the_solvers_own(solver, options, momentum):
    trainer = shared(simple(solver=solver()), **options)
    trainer.run(save=False)
    assert dict(trainer.walk())["share"].ahead == pytest.approx(momentum)


def test_nan_in_a_job_is_named():
    with pytest.raises(MokoshError, match="NaN or infinite at step 2 of epoch 1"):
        shared(simple(solver=u.SGD(1e38), loss=u.MSE())).run(save=False)


def fashion(kind):
    data = open_dataset("fashion-mnist")
    if kind == "mlp":
        layers, solver, batch = [u.Dense(100), u.Tanh()], u.SGD(0.01, 0.9), 60
    else:
        layers = [[u.Dense(width), u.BatchNorm(), u.ReLU()] for width in (128, 64)]
        solver, batch = u.AdamW(), 64
    loader = FullBatchLoader(data, batch, validation_ratio=0.1)
    return u.Trainer(loader, [layers, u.Dense(10)], solver=solver, epochs=5)


@pytest.mark.skipif(
    not (SYSTEM_FOLDER / "fashion-mnist").is_dir(), reason="needs Debian's dataset-fashion-mnist"
)
@pytest.mark.parametrize(("kind", "steps"), [("mlp", 50), ("batch norm", None)])
def test_four_shards_end_within_half_a_point_of_one_process(kind, steps):
    def accuracy(trainer):
        return trainer.run(save=False, threads=1)["test"]["accuracy"]

    assert accuracy(shared(fashion(kind), 4, steps)) >= accuracy(fashion(kind)) - 0.005
    assert accuracy(shared(fashion(kind), 16, steps)) > (0.855 if kind == "mlp" else 0.865)
