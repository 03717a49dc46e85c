"""Devices and comparisons that the tests share."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mokosh.engine import Array, Countdown, Graph, NumpyDevice, Plan, Workflow
from mokosh.launcher import main
from mokosh.loaders import open_dataset
from mokosh.loaders.datasets.inspection import inspect_dataset

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
GUARD = 256


class GuardedDevice(NumpyDevice):
    """Has memory apart from the host's, as a GPU has. Every buffer starts as NaN, with more NaN
    on both sides: a stray read spoils the result, and `check` finds a stray write."""

    shares_host_memory = False
    reuses_buffers = False

    def __init__(self, **options):
        super().__init__(**options)
        self.blocks = []
        self.uploads = self.downloads = 0

    def allocate(self, nbytes):
        block = super().allocate(nbytes + 2 * GUARD)
        block[:] = 0xFF
        self.blocks.append(block)
        return block[GUARD:-GUARD]

    def upload(self, host, buffer):
        self.uploads += 1
        super().upload(host, buffer)

    def download(self, buffer, host):
        self.downloads += 1
        super().download(buffer, host)

    def check(self):
        for block in self.blocks:
            assert (block[:GUARD] == 0xFF).all(), "a kernel wrote before its buffer"
            assert (block[-GUARD:] == 0xFF).all(), "a kernel wrote past its buffer"


def assert_close(actual, expected, tolerance):
    """Equal within `tolerance` of the largest expected value. A NaN on either side fails."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    error = np.abs(actual.astype(np.float64) - expected.astype(np.float64)).max()
    largest = max(np.abs(expected.astype(np.float64)).max(), 1e-30)
    assert error <= tolerance * largest, f"off by {error / largest:.3g} of the largest value"


def compute(function, *inputs, device=None):
    """Run ops on ndarrays, and return the ndarray or the list of them that `function` gives."""
    device = device or GuardedDevice()
    with Graph() as graph:
        outputs = function(*(x if isinstance(x, Array) else Array(x) for x in inputs))
    listed = [outputs] if isinstance(outputs, Array) else list(outputs)
    Plan(graph, device, keep=listed).run()
    if isinstance(device, GuardedDevice):
        device.check()
    values = [array.mem.copy() for array in listed]
    return values[0] if isinstance(outputs, Array) else values


def run_in_loop(*units, steps=1, **options):
    workflow, countdown = Workflow(), Countdown(steps)
    workflow.end.link_from(workflow.loop(*units, countdown, until=countdown.done))
    workflow.run(**options)
    return workflow


def batch(values, live):
    array = Array(values)
    array.rows = Array(live, np.int32)
    return array


def mokosh(*args, env=None, **options):
    """Run the command in a process of its own."""
    return subprocess.run(
        [sys.executable, "-m", "mokosh.launcher", *map(str, args)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        timeout=900,
        **options,
    )


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.03)
    return found


@contextmanager
def serving(*args, warnings=(), fuzzed=False, **env):
    """Run a command that is a server, and give its port. It must end with just these warnings,
    to which `fuzzed` requests may add others of their kind."""
    command = [sys.executable, "-m", "mokosh.launcher", *map(str, args), "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | env, **pipes) as process:
        try:
            line = next((line for line in process.stdout if "serving at" in line), None)
            assert line, process.stderr.read()
            yield int(re.search(r":(\d+)$", line)[1])
        finally:
            process.terminate()
        expected = "".join(f"warning: in a request: {warning}\n" for warning in warnings)
        errors = process.communicate()[1]
        if fuzzed:
            later = errors[len(expected) :].splitlines(keepends=True)
            expected += "".join(x for x in later if x.startswith("warning: in a request: "))
        assert (errors, process.returncode) == (expected, 0), errors


def in_process(capsys, *args):
    """Run the command here, and return its exit status, its output and its errors."""
    return main(list(map(str, args))), *capsys.readouterr()


def facts_of(source, **options):
    return inspect_dataset(open_dataset(source, **options))


def write_image(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    from PIL import Image  # the tests on a GPU go without

    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return str(path)


def idx_bytes(array):
    code = {"uint8": 8, "int8": 9, "int16": 11, "int32": 12, "float32": 13, "float64": 14}
    header = (
        bytes([0, 0, code[array.dtype.name], array.ndim]) + np.array(array.shape, ">u4").tobytes()
    )
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def idx_files(count=200):
    """A tiny data set in MNIST's layout, by file name. Class c has a bright row c."""
    rng, files = np.random.default_rng(0), {}
    for split, size in (("train", count), ("t10k", count // 4)):
        labels = (np.arange(size) % 10).astype(np.uint8)
        images = rng.integers(0, 100, (size, 10, 6), np.uint8)
        images[np.arange(size), labels] += 150
        files[f"{split}-images-idx3-ubyte"] = idx_bytes(images)
        files[f"{split}-labels-idx1-ubyte"] = idx_bytes(labels)
    return files


def write_folder(folder, files):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        Path(folder, name).write_bytes(data)
    return folder


def first_on_path(folder):
    """A PYTHONPATH that keeps the caller's, by which a clone that is not installed is found."""
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
