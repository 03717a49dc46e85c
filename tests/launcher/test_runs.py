"""Resuming, testing, dry-running, comparing and exporting runs, from the command line."""

import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
from support import ROOT, idx_files, in_process, write_folder
from trainers import timeless

from mokosh.engine import InputError, ResultStore

RUN = ["run", ROOT / "examples/fashion.py", "data=data"]


@pytest.fixture(autouse=True)
def data(own_folder):
    write_folder("data", idx_files())


def result(folder):
    return timeless(json.loads(Path(folder, "result.json").read_text()))


@pytest.mark.slow
def test_sigterm_saves_and_resume_goes_on_while_a_second_run_is_refused(capsys):
    Path("long.py").write_text(
        Path(RUN[1])
        .read_text()
        .replace("schedule=Cosine()", "")
        .replace("epochs=15", "epochs=10**6")
    )
    job = ["run", "long.py", "data=data", "--out", "run"]
    command = [sys.executable, "-m", "mokosh.launcher", *job, "--seed", "3"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stdout if line.startswith("epoch 2/"))
        refusal = in_process(capsys, *job, "--resume")
        process.send_signal(signal.SIGTERM)
        out, errors = process.communicate()
    assert refusal[0] == 2 and "another run is using run" in refusal[2]
    assert (process.returncode, errors) == (143, "terminated\n") and "--resume --out run" in out
    epochs = f"epochs={len(Path('run/metrics.jsonl').read_text().splitlines()) + 2}"
    status, out, errors = in_process(capsys, *job, epochs, "--resume")
    assert status == 0 and "resumed from" in out and "epochs was 1000000" in errors
    assert in_process(capsys, *job[:-1], "alone", epochs, "--seed", "3")[0] == 0
    assert result("run") == result("alone")


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("command", "options"),
    [(RUN[:2], ["data=data", "hidden=7", "epochs=2"]), (["train", "data"], ["--epochs", "1"])],
)
def test_test_scores_a_run_with_its_own_settings_and_dry_run_saves_nothing(
    command, options, capsys
):
    status, out, _ = in_process(capsys, *command, *options, "--dry-run", "--out", "run")
    assert status == 0 and "weights" in out and os.listdir() == ["data"]
    assert in_process(capsys, *command, *options, "--out", "run", "--seed", "5")[0] == 0
    log = Path("run/log.txt").read_text()
    assert in_process(capsys, *command, "--test", "--out", "run", "--result-file", "r.json")[0] == 0
    assert json.loads(Path("r.json").read_text())["test"] == result("run")["test"]
    assert Path("run/log.txt").read_text() == log
    assert in_process(capsys, "export", "run", "m.onnx")[0] == 0
    assert onnxruntime.InferenceSession("m.onnx").get_inputs()[0].shape == ["batch", 10, 6, 1]


def test_runs_are_compared_and_merged_into_a_store(capsys):
    for name, lr in [("=a", 0.1), ("b", 0.001), ("c", 0.01)]:
        in_process(capsys, *RUN, "epochs=2", f"lr={lr}", "--out", f"runs/{name}")
    Path("runs/c/result.json").unlink()
    write_folder("runs/d", {"run.json": b"{"})
    status, out, errors = in_process(capsys, "runs", "--sort", "train/loss", "--save", "all.json")
    header, *rows = (line.split() for line in out.splitlines())
    assert status == 0 and "runs/d/run.json is damaged" in errors and "hidden" not in header
    assert [row[:3] for row in rows] == [
        ["runs/=a", "finished", "0.1"],
        ["runs/c", "unfinished", "0.01"],
        ["runs/b", "finished", "0.001"],
    ]

    in_process(capsys, *RUN, "epochs=2", "lr=0.01", "--out", "runs/c", "--resume")
    os.chdir("runs")
    out = in_process(capsys, "runs", "../all.json", "=a", "c", "--csv")[1]
    table = {row["run"]: row for row in csv.DictReader(out.splitlines())}
    assert list(table) == ["'=a", "runs/b", "c"] and table["c"]["state"] == "finished"
    assert float(table["c"]["test/loss"]) == result("c")["test"]["loss"]


NOISE = """
from mokosh.launcher import Range
from mokosh.loaders import FullBatchLoader, open_dataset
from mokosh.units import SGD, Dense, Trainer

def build(lr=Range(0.1, 0.01, 1.0)):
    loader = FullBatchLoader(open_dataset("a.csv"), validation_ratio=0.2)
    return Trainer(loader, [Dense(2)], solver=SGD(lr), epochs=3, best="max:train/loss")
"""


def test_a_script_says_what_its_data_left_out_and_which_epoch_is_saved(capsys):
    Path("a.py").write_text(NOISE)
    Path("a.csv").write_text("a,b,y\n" + "1,0,u\n2,0,v\n" * 20 + "3,0,\n")
    out = in_process(capsys, "run", "a.py", "--out", "runs/one")[1]
    assert 'note: left out, with no "y": 1 row' in out
    assert out.endswith("the saved model is that of epoch 1, which was the best\n")
    out = in_process(capsys, "run", "a.py", "--optimize", 2, "--out", "runs/search")[1]
    assert out.count('note: left out, with no "y"') == 1

    shown, sorted_by, for_programs = (
        in_process(capsys, "runs", *options)[1].splitlines()[0]
        for options in ([], ["--sort", "best/value"], ["--csv"])
    )
    assert "best/" not in shown and "best trial" in shown
    assert "best/value" in sorted_by and "best/settings/lr" in for_programs


def test_a_store_is_keyed_by_configuration():
    first, second = ResultStore(), ResultStore()
    first.add({"lr": 1.0, "sizes": (1, 2)}, {"score": 1}, seed=0)
    second.add({"lr": 1.0, "sizes": (1, 2)}, {"score": 1}, seed=0)
    second.add({"sizes": [1, 2], "lr": 1}, {"score": 2}, seed=1)
    second.add({"lr": 2}, {"score": 3})
    first.merge(second).save("store.json")
    store = ResultStore.load("store.json")
    assert store[{"lr": 1, "sizes": [1, 2]}] == [{"score": 1}, {"score": 2}]
    assert (len(store), len(store.configs()), {"lr": 2} in store, {"lr": 3} in store) == (
        3,
        2,
        True,
        False,
    )
    Path("store.json").write_text('{"format": "results", "version": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        ResultStore.load("store.json")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([*RUN, "--resume"], "Add --out RUN"),
        ([*RUN, "--test"], "Add --out RUN"),
        ([*RUN, "--test", "--out", "data"], "data holds no run"),
        ([*RUN, "--resume", "--overwrite", "--out", "x"], "Pass one"),
        ([*RUN, "--snapshot-seconds", "-1"], "snapshot_seconds must be"),
        (["runs"], "cannot read runs"),
        (["runs", "data"], "there are no runs in data"),
        (["runs", "data/t10k-labels-idx1-ubyte"], "holds no results"),
        (["export", "data", "m.onnx"], "there is no model"),
        (["export", "data", "m.pt"], "must end in .onnx"),
    ],
)
def test_bad_input_exits_with_2(args, message, capsys):
    status, _, error = in_process(capsys, *args)
    assert status == 2 and message in error and os.listdir() == ["data"]
