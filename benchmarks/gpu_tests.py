"""A stage of gpu.py: the tests that run on one backend's device, and no others.

It fails if none ran. The file is its own pytest plugin, so that xdist's workers load it too.
"""

import argparse
import importlib.util
import os
import re
import sys
import time
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parent.parent / "tests"
DEVICES = {"cuda": ("cuda-bindings", "pycuda"), "opencl": ("opencl-0",)}  # as tests/gpus.py has it
MOST_WORKERS = 8  # each has a context of its own on the device
OUT_OF_TIME = "the stage's time was up"


def pytest_addoption(parser):
    parser.addoption("--gpu-backend")
    parser.addoption("--gpu-deadline", type=float)


def missing_library(error):
    """The name of the absent library that is the cause of `error`, if one is."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name:
            return None if error.name.startswith("mokosh") else error.name
        error = error.__cause__
    return None


class Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if name := missing_library(error):
                pytest.skip(f"{self.path.name} needs {name}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        if name := missing_library(error):
            pytest.skip(f"needs {name}")
        raise


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    backend = config.option.gpu_backend

    def on_the_device(item):
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        named = any(isinstance(value, str) and value in DEVICES[backend] for value in values)
        return named or backend in item.fixturenames

    items[:] = filter(on_the_device, items)


def pytest_runtest_setup(item):
    if time.time() > item.config.option.gpu_deadline:
        pytest.skip(OUT_OF_TIME)


class Tally:
    passed = late = 0

    def pytest_runtest_logreport(self, report):
        self.passed += report.when == "call" and report.passed
        self.late += report.skipped and OUT_OF_TIME in str(report.longrepr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=list(DEVICES), default="cuda")
    parser.add_argument("--seconds", type=float, default=400)
    args, options = parser.parse_known_args()
    os.environ.pop("CI", None)  # under which a skip would fail
    mention = re.compile(r"\bgpus\b|[(, ](cuda_gpu|gpu|opencl)[,)]")
    files = [x for x in sorted(TESTS.rglob("test_*.py")) if mention.search(x.read_text("utf-8"))]
    options += ["-o", "addopts=--import-mode=importlib", "-p", "no:cacheprovider", "-q", "-rfEs"]
    options += ["-p", "gpu_tests", f"--gpu-backend={args.backend}", "--tb=short"]
    options += [f"--gpu-deadline={time.time() + args.seconds}", "--continue-on-collection-errors"]
    workers = min(MOST_WORKERS, (os.cpu_count() or 1) // 2)
    if workers > 1 and importlib.util.find_spec("xdist"):
        options += ["-n", str(workers), "--dist", "worksteal"]
    status = pytest.main([*options, *map(str, files)], plugins=[tally := Tally()])
    print(f"{tally.passed} tests passed on the {args.backend} device.")
    if tally.late:
        return f"{tally.late} tests were not reached. Install pytest-xdist, or raise --seconds."
    return status if tally.passed else "No test passed on the device."


if __name__ == "__main__":
    sys.exit(main())
