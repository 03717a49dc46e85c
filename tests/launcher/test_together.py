"""Members, folds and trials that train together end where each would alone."""

import itertools
import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_close, in_process, mokosh

from mokosh.engine import Array, Countdown, Graph, InputError, NumpyDevice, Plan, Unit, Workflow
from mokosh.engine.cpu import compiler, work_queue
from mokosh.engine.cpu.target import Target
from mokosh.engine.graph.templates import Templates
from mokosh.launcher.search import slices
from mokosh.loaders import Dataset, FullBatchLoader
from mokosh.loaders.datasets.splits import Fold, holding_out
from mokosh.units import Ensemble, Model

SCRIPT = """
import os, signal
from pathlib import Path
import numpy as np
from mokosh import units as u
from mokosh.engine import Array
from mokosh.launcher import Choice, Range
from mokosh.loaders import Dataset, FullBatchLoader, WindowLoader

X = np.random.default_rng(0).standard_normal((203, 6)).astype("f4")

class Diary(u.Monitor):
    def before_epoch(self, now):
        if now.mode == "train":
            with Path("diary").open("a") as file:
                file.write(f"{self.seed} {now.epoch}\\n")
            stop = Path("stop").read_text().split() if Path("stop").exists() else [0, 0]
            if len(Path("diary").read_text().splitlines()) == int(stop[0]):
                os.kill(os.getppid() if "master" in stop else os.getpid(), getattr(signal, stop[1]))

class Own(u.Trainer):
    def run(self, **options):
        return super().run(**options) | {"own": True}

CALLS = Array(0.0, "f4")

class Counted(u.Layer):
    def forward(self, x, training):
        if training:
            CALLS[...] = CALLS + 1
        return x

def build(
    lr=Range(0.03, 1e-4, 0.3), decay=Range(0.01, 0.001, 0.5), drop=Choice(0.1, 0.3),
    width=8, kind="",
):
    y = X[:, :1] * 3 + X[:, 1:2] if kind == "values" else (X[:, 0] * X[:, 1] > 0).astype(int)
    loader = FullBatchLoader(
        Dataset.from_arrays(X, y), 16, validation_ratio=0.2, on_device=kind != "host"
    )
    if kind == "windows":
        loader = WindowLoader(X, 4)
    layers = [u.Dense(width), u.BatchNorm(), u.ReLU(), u.Dropout(drop)]
    layers += [Counted()] if kind == "shared" else []
    layers.append(u.Dense(1 if kind == "values" else 2))
    solver = u.AdamW(lr, weight_decay=decay, schedule=u.Cosine())
    monitors = [Diary(), u.EarlyStopping(patience=2)]
    trainer = Own if kind == "own" else u.Trainer
    return trainer(loader, layers, solver=solver, epochs=12, monitors=monitors)
"""
RUN = ("run", "net.py", "--threads", 2)


@pytest.fixture(autouse=True)
def script(own_folder):
    Path("net.py").write_text(SCRIPT)


def results(run):
    def untimed(figures):
        return {key: x for key, x in figures.items() if key != "seconds"}

    return json.loads(Path(run, "result.json").read_text(), object_hook=untimed)


def diary():
    lines = [tuple(map(int, x.split())) for x in Path("diary").read_text().splitlines()]
    Path("diary").unlink()
    return lines


def same_model(first, second):
    x = np.eye(6)
    return np.array_equal(Model.load(first).outputs(x), Model.load(second).outputs(x))


@pytest.mark.parametrize("width", [8, pytest.param(2048, marks=pytest.mark.slow)])
def test_each_member_has_the_bits_of_a_run_of_its_own(width, capsys):
    """The wide network's kernels are cut for two threads, and one runs all their pieces."""
    command = [*RUN, f"width={width}"]
    status, out, _ = in_process(capsys, *command, "--ensemble", 5, "--seed", 3, "--out", "run")
    assert status == 0 and "one after another" not in out
    seeds = [seed for seed, _ in diary()]
    assert seeds != sorted(seeds)
    members = results("run")["members"]
    for number, member in enumerate(members, 1):
        in_process(capsys, *command, "--seed", number + 2, "--out", number)
        assert member == results(str(number))
        assert same_model(f"run/members/000{number}", str(number))
    assert len({len(x["epochs"]) for x in members}) > 1  # each has stopped by its own figures
    assert not list(Path("run/members").glob("*/snapshots/*"))


def test_each_trial_has_the_bits_of_a_run_of_its_own(capsys):
    assert in_process(capsys, *RUN, "--optimize", 4, "--out", "run")[0] == 0
    assert [epoch for _, epoch in diary()[:2]] == [1, 1]
    assert len({x["settings"]["drop"] for x in results("run")["trials"]}) == 2
    for trial in results("run")["trials"]:
        settings = [f"{key}={x!r}" for key, x in trial["settings"].items()]
        in_process(capsys, *RUN, *settings, "--out", trial["number"])
        assert (
            results(str(trial["number"])).items()
            <= results(f"run/trials/000{trial['number']}").items()
        )
    assert same_model("run", str(results("run")["best"]["number"]))


@pytest.mark.parametrize(
    ("plan", "stop"),
    [
        (("--ensemble", 3), "8 SIGINT"),
        (("--optimize", 2, "--sequential"), "3 SIGINT"),
        pytest.param(("--ensemble", 2, "--sequential"), "7 SIGKILL", marks=pytest.mark.slow),
        pytest.param(("--optimize", 13, "--sequential"), "42 SIGKILL", marks=pytest.mark.slow),
        pytest.param(
            ("--optimize", 7, "--sampler", "genetic", "--sequential"),
            "36 SIGTERM",
            marks=pytest.mark.slow,
        ),
        pytest.param(("--folds", 6), "40 SIGKILL", marks=pytest.mark.slow),
        pytest.param(("--optimize", 13), "24 SIGKILL", marks=pytest.mark.slow),
        pytest.param(
            ("--optimize", 6, "--sampler", "genetic"), "9 SIGTERM", marks=pytest.mark.slow
        ),
    ],
)
def test_a_stopped_run_goes_on_to_the_same_end(plan, stop, capsys):
    assert in_process(capsys, *RUN, *plan, "--out", "whole")[0] == 0
    epochs = len(diary())
    Path("stop").write_text(stop)
    command = [*RUN, *plan, "--out", "run", "--resume"]
    if "SIGINT" in stop:
        assert in_process(capsys, *command)[0] == 130
    else:
        every = ("--snapshot-epochs", 1) if "SIGKILL" in stop else ()
        assert mokosh(*command, *every).returncode in (-9, 143)
    assert not Path("run/result.json").exists()
    assert in_process(capsys, *command)[0] == 0
    under_way = 1 if "--sequential" in plan else 4
    assert len(diary()) <= epochs + (under_way if "SIGKILL" in stop else 0)
    assert results("run") == results("whole") and same_model("run", "whole")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plan", "first", "stop", "then"),
    [
        (("--ensemble", 3), ("--workers", 2), "9 SIGKILL master", ("--workers", 1)),
        (("--optimize", 5), ("--workers", 1), "12 SIGKILL master", ("--sequential",)),
        (("--folds", 2), ("--sequential",), "5 SIGKILL", ("--workers", 1)),
        (("--optimize", 2), ("--workers", 1, "--respawn"), "5 SIGKILL", None),
    ],
)
def test_runs_on_slaves_go_on_from_their_snapshots(plan, first, stop, then, capsys):
    assert in_process(capsys, *RUN, *plan, "--sequential", "--out", "whole")[0] == 0
    epochs = len(diary())
    Path("stop").write_text(stop)
    command = [*RUN, *plan, "--out", "run", "--resume"]
    done = mokosh(*command, *first, "--snapshot-epochs", 1)
    if then is None:
        assert "its job is redone" in done.stdout + done.stderr
    else:
        assert done.returncode == -9 and list(Path("run").glob("*/*/snapshots/*"))
        done = mokosh(*command, *then)
    assert done.returncode == 0, done.stderr
    assert epochs <= len(diary()) <= epochs + 2  # one for each under way
    assert results("run") | {"cluster": None} == results("whole") | {"cluster": None}
    assert same_model("run", "whole") and not list(Path("run").glob("*/*/snapshots/*"))


def walk(steps, saveable):
    class Step(Unit):
        state_names = ("place",) if saveable else ("place", "tool")
        place, tool = 0.0, object()

        def run(self):
            self.place = np.cos(self.place + self.step)

    workflow, step, countdown = Workflow(), Step(), Countdown(steps)
    workflow.end.link_from(workflow.loop(step, countdown, until=countdown.done))
    return workflow, step


@pytest.mark.parametrize("saveable", [True, False])
def test_any_workflow_that_can_be_saved_is_done_in_slices(saveable, monkeypatch):
    """Each slice goes to a new slave, which has only the snapshot."""
    monkeypatch.setattr(slices, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    monkeypatch.setattr("mokosh.engine.workflow.workflow.HEARTBEAT_SECONDS", 0)
    whole, expected = walk(100, saveable)
    whole.run(save=False)

    def job(workflow):
        return (yield from sliced.run(workflow, {"save": False}))

    answer, count = {"snapshot": None}, 0
    while "snapshot" in answer:
        workflow, step = walk(100, saveable)
        sliced, count = slices.SlicedRun(job(workflow)), count + 1
        answer = sliced.answer({"seconds": 20, "epochs": None, "snapshot": answer["snapshot"]})
    assert (step.place, step.step) == (expected.place, 100) and (count > 2) == saveable


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["kind=own"], "Own has its own run()"),
        (["kind=host"], "in Python"),
        (["kind=shared"], "an Array that they share"),
        (["--sequential"], ""),
    ],
)
def test_those_that_cannot_train_together_take_turns(words, reason, capsys):
    status, out, _ = in_process(capsys, *RUN, *words, "--ensemble", 2, "--out", "run")
    assert status == 0 and out.count("one after another") == bool(reason) and reason in out
    epochs = diary()
    assert epochs == sorted(epochs)
    assert all(("own" in x) == ("kind=own" in words) for x in results("run")["members"])


def test_no_more_are_begun_than_memory_holds(capsys, monkeypatch):
    monkeypatch.setattr("mokosh.launcher.search.together.available_memory", lambda: 1000)
    out = in_process(capsys, *RUN, "--ensemble", 3, "--out", "run")[1]
    epochs = diary()
    assert out.count("two would not fit in memory") == 1 and epochs == sorted(epochs)


def test_a_member_that_diverges_says_so(capsys):
    status, _, errors = in_process(capsys, *RUN, "lr=1e30", "--ensemble", 3, "--out", "run")
    assert status and errors.count("NaN or infinite") == 1 and "Traceback" not in errors


def test_folds_share_out_the_samples_and_each_class():
    y = np.repeat([0, 1, 2], [40, 12, 1])
    data, held = Dataset.from_arrays(np.arange(53.0)[:, None], y), []
    for number in range(1, 5):
        with holding_out(Fold(number, 4, seed=7)):
            loader = FullBatchLoader(data, validation_ratio=0.5)
        loader.load(seed=number)
        train, valid = loader.splits["train"], loader.splits["valid"]
        assert sorted([*train, *valid]) == [*range(53)]
        assert np.bincount(y[valid])[:2].tolist() == [10, 3]
        held += valid.tolist()
    assert sorted(held) == [*range(53)] and FullBatchLoader(data).fold is None
    with holding_out(Fold(1, 54, 0)), pytest.raises(InputError, match="cannot make 54 folds"):
        FullBatchLoader(data).load()


@pytest.mark.parametrize("kind", ["labels", "values"])
def test_the_out_of_fold_score_is_that_of_each_model_on_its_fold(kind, capsys):
    status, out, _ = in_process(capsys, *RUN, f"kind={kind}", "--folds", 3, "--out", "run")
    assert status == 0 and "out of fold (203 samples)" in out
    script = runpy.run_path("net.py")
    x, guesses = script["X"], np.full(203, np.nan)
    for number, model in enumerate(Model.load("run").members, 1):
        with holding_out(Fold(number, 3, 0)):
            loader = script["build"](kind=kind).loader
        loader.load()
        guesses[loader.splits["valid"]] = model.predict(x[loader.splits["valid"]]).ravel()
    scores = results("run")["out_of_fold"]
    if kind == "labels":
        assert_close(scores["accuracy"], np.mean(guesses == (x[:, 0] * x[:, 1] > 0)), 1e-9)
    else:
        assert_close(scores["rmse"], np.mean((guesses - 3 * x[:, 0] - x[:, 1]) ** 2) ** 0.5, 1e-5)


def test_folds_of_a_table_make_a_model_for_predict(capsys):
    rows = [f"{a},{'xyz'[a % 3]},{'ab'[a > 30]}" for a in range(61)]
    Path("t.csv").write_text("\n".join(["a,b,kind", *rows]))
    command = ["train", "t.csv", "--target", "kind", "--epochs", 2, "--out", "run", "--resume"]
    assert in_process(capsys, *command, "--folds", 2)[0] == 0
    members = results("run")["members"]
    assert [x["epochs"][0]["valid"]["samples"] for x in members] == [31, 30]
    assert [x["epochs"][0]["train"]["samples"] for x in members] == [30, 31]
    assert isinstance(Model.load("run"), Ensemble)
    assert len(in_process(capsys, "predict", "run", "t.csv")[1].splitlines()) == 62
    assert "the number of folds: 2 then, 3 now" in in_process(capsys, *command, "--folds", 3)[2]
    refusal = in_process(capsys, *command, "--folds", 2, "--validation-ratio", 0.1)[2]
    assert "Leave --validation-ratio out" in refusal


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--folds", 1], "--folds must be"),
        (["--folds", 2, "--ensemble", 2], "Leave --ensemble out"),
        (["--folds", 2, "--optimize", 2], "--optimize first, and then --folds"),
        (["kind=windows", "--folds", 2], "windows that overlap"),
        (["--sequential"], "is for many runs"),
    ],
)
def test_a_plan_that_makes_no_sense_is_refused(words, message, capsys):
    status, _, errors = in_process(capsys, *RUN, *words)
    assert status == 2 and message in errors


def test_a_units_own_stop_iteration_comes_out_as_it_is():
    class Exhausted(Unit):
        def run(self):
            next(iter(()))

    workflow = Workflow()
    workflow.chain(workflow.start, Exhausted(), workflow.end)
    with pytest.raises(StopIteration):
        workflow.run(backend=NumpyDevice(), save=False)


@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "x86_64-pc-windows-msvc"])
def test_the_queue_compiles_for(triple):
    target = Target("sse", triple, "", "")
    assert "work_queue" in compiler.assembly(work_queue.runtime_text(target), target)


def test_graphs_that_differ_only_in_their_arrays_are_lowered_once(monkeypatch):
    device, templates, lowered = NumpyDevice(), Templates(), []
    lower_all = device.lower_all
    monkeypatch.setattr(device, "lower_all", lambda ops: lowered.append(ops) or lower_all(ops))

    def planned(seed, factor=2.0, twice=False):
        first, second = np.random.default_rng(seed).standard_normal((2, 5, 5), "f4")
        x, y = Array(first), Array(second)
        with Graph() as graph:
            total = np.tanh(x @ (x if twice else y) * factor).sum(0)
        with templates.in_use():
            plan = Plan(graph, device, [total])
        return plan, total, np.tanh(first @ (first if twice else second) * factor).sum(0)

    cases = [planned(0), planned(1), planned(2, factor=3.0), planned(3, twice=True), planned(4)]
    assert len(lowered) == 3
    for plan, _, _ in cases:
        plan.run()
    for _, total, expected in cases:
        assert_close(total.mem, expected, 1e-5)
