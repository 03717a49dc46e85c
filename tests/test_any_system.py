"""A user's commands, as real processes, in tests that need nothing of POSIX."""

import csv
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest
from op_cases import CASES, TOLERANCE, one_of_each_kind, over
from support import assert_close, compute, until

from mokosh.engine import NumpyDevice
from mokosh.engine.runs.files import load_state, save_state
from mokosh.engine.runs.status import read_status
from mokosh.units import Ensemble, Model

pytestmark = pytest.mark.slow

MOKOSH = [sys.executable, "-m", "mokosh.launcher"]
# Ctrl-C goes to all in a console or a group, so each command gets its own.
APART = {"start_new_session": True, "creationflags": getattr(subprocess, "CREATE_NO_WINDOW", 0)}
LABELS = ["роза", "菊", "œillet"]
SCRIPT = """
import os, signal, time
import numpy as np
import psutil
from mokosh import units as u
from mokosh.loaders import Dataset, FullBatchLoader

class Stop(u.Monitor):
    def after_epoch(self, now):
        if now.epoch == 3 and os.environ.get("STOP") == "kill":
            psutil.Process().kill()
        if now.epoch == 3 and os.environ.get("STOP") == "ctrl-c":
            before = children()
            os.kill(0, getattr(signal, "CTRL_C_EVENT", signal.SIGINT))
            time.sleep(1)
            with open("alive.txt", "w") as file:
                print(len(before) >= 2 and children() == before, file=file)

def children():
    return {x.pid for x in psutil.Process().children() if os.name == "nt" or x.status() != "zombie"}

def build(stop=True):
    x = np.random.default_rng(0).standard_normal((400, 6))
    data = FullBatchLoader(Dataset.from_arrays(x, x[:, 0] > x[:, 1]), 16, validation_ratio=0.2)
    layers = [u.Dense(16), u.ReLU(), u.Dropout(0.1), u.Dense(2)]
    monitors = [Stop()] if stop else []
    return u.Trainer(data, layers, solver=u.AdamW(0.01), epochs=5, monitors=monitors)
"""
ROWS = np.random.default_rng(1).standard_normal((50, 6))


def mokosh(*words, status=0, **env):
    done = subprocess.run(
        [*MOKOSH, *map(str, words)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env=os.environ | env,
        timeout=300,
        **APART,
    )
    said = done.stdout.decode() + done.stderr.decode()
    assert done.returncode != 0 if status is None else done.returncode == status, said
    assert "Traceback" not in said
    return said


def outputs(run):
    model = Model.load(run)
    members = model.members if isinstance(model, Ensemble) else [model]
    return [member.outputs(ROWS).tobytes() for member in members]


@pytest.fixture
def script():
    Path("net.py").write_text(SCRIPT)
    return "run", "net.py", "--threads", 2


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("мои данные")
    rng = np.random.default_rng(0)
    rows = [f"{n % 3 * 5 + rng.random():.2f},{rng.random():.2f},{LABELS[n % 3]}" for n in range(90)]
    (folder / "flowers.csv").write_text("\n".join(["length,width,kind", *rows]), "utf-8")
    mokosh("train", folder / "flowers.csv", "--target", "kind", "--out", folder / "run")
    return folder


@over(one_of_each_kind(CASES)[::3])
def test_kernels_and_gradients_match_their_references(case):
    inputs = case.inputs("float32")
    expected = compute(case.everything, *inputs, device=NumpyDevice(numba=False))
    actual = compute(case.everything, *inputs, device=NumpyDevice(threads=2))
    for got, wanted in zip(actual, expected, strict=True):
        assert_close(got, wanted, TOLERANCE["float32"])


def test_a_killed_run_goes_on_to_the_same_bits(script):
    mokosh(*script, "--out", "whole")
    mokosh(*script, "--out", "cut", STOP="kill", status=None)
    assert read_status(Path("cut"))["state"] == "lost"
    assert "resumed from" in mokosh(*script, "--out", "cut", "--resume")
    assert outputs("cut") == outputs("whole")


def test_a_file_that_a_reader_holds_for_a_while_is_replaced():
    save_state(Path("state"), {"epoch": 1}, "test", 1)
    with open("state", "rb") as reader:
        threading.Timer(0.3, reader.close).start()
        save_state(Path("state"), {"epoch": 2}, "test", 1)
    assert load_state(Path("state"), "test", 1) == {"epoch": 2}


def test_the_table_commands_keep_every_letter(table):
    assert "菊" in mokosh("inspect", table / "flowers.csv", "--target", "kind")
    with open("out.csv", "wb") as file:
        words = ["predict", table / "run", table / "flowers.csv"]
        subprocess.run([*MOKOSH, *words], stdout=file, check=True)
    with open("out.csv", encoding="utf-8", newline="") as file:
        assert [row["prediction"] for row in csv.DictReader(file)] == LABELS * 30
    mokosh("report", table / "run", "report.html")
    assert "菊" in Path("report.html").read_text("utf-8")


def test_a_reader_that_leaves_early_is_no_error(table):
    words = [*MOKOSH, "predict", table / "run", table / "flowers.csv"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_the_server_answers_after_more_connections_than_it_can_hold(table):
    from mokosh.launcher.serving.server import connection_limit

    def ask():
        body = json.dumps({"input": [{"length": 5.5, "width": 0.5}]}).encode()
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/predict", body, 60) as answer:
                return json.load(answer)["result"]
        except OSError:
            return None

    with open("log", "wb") as log:
        words = [*MOKOSH, "serve", table / "run", "--port", "0"]
        server = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **APART)
    try:
        said = until(lambda: re.search(rb"at http://\S+:(\d+)", Path("log").read_bytes()), 300)
        port = int(said[1])
        with ExitStack() as stack:
            for _ in range(connection_limit() + 1):
                last = stack.enter_context(socket.create_connection(("127.0.0.1", port), 60))
            assert last.recv(1) == b""
        assert until(ask) == ["菊"]
    finally:
        for process in [*psutil.Process(server.pid).children(), server]:
            process.send_signal(signal.SIGTERM)
        server.wait()
    assert b"Traceback" not in Path("log").read_bytes()


def test_folds_that_train_together_have_the_bits_of_those_that_take_turns(script):
    said = mokosh(*script, "stop=false", "--folds", 3, "--out", "together")
    assert "one after another" not in said
    mokosh(*script, "stop=false", "--folds", 3, "--out", "turns", "--sequential", "--threads", 1)
    assert len(set(outputs("together"))) == 3
    assert outputs("together") == outputs("turns")


def test_ctrl_c_spares_the_slaves_until_the_master_has_saved(script, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    words, env = (
        [*script, "--workers", 2, "--wait-for", 2, "--out", "run"],
        {"TMPDIR": str(scratch)},
    )
    said = mokosh(*words, STOP="ctrl-c", status=130, **env)
    assert Path("alive.txt").read_text() == "True\n", said
    assert "resumed from" in mokosh(*words, "--resume", **env)
    assert (Model.load("run").predict(ROWS) == (ROWS[:, 0] > ROWS[:, 1])).mean() > 0.85
    assert not list(scratch.glob("tmp*"))
