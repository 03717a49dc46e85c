"""A pytest plugin for `.ci/versions`, which may lack libraries, and the time for every test."""

import sys
import types
import zlib

import pytest


def pytest_addoption(parser):
    parser.addoption("--absent", action="append", default=[], help="skip what needs this library")
    parser.addoption("--one-in", type=int, default=1, help="run about one in so many of the tests")


class SkipsOnUse(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("_") or name == "pytest_plugins":
            raise AttributeError(name)
        pytest.skip(f"No module named '{self.__name__}'", allow_module_level=True)


def pytest_configure(config):
    # Many files import it for one of their tests, and Mokosh never does.
    if "onnxruntime" in config.option.absent:
        sys.modules["onnxruntime"] = SkipsOnUse("onnxruntime")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """By a hash of its name, so that a new test does not change which of the others run."""
    left_out = {x for x in items if zlib.crc32(x.nodeid.encode()) % config.option.one_in}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def excused(report, config):
    said = f"{report.longrepr}{report.sections}" if report.failed else ""
    for name in config.option.absent:
        if f"No module named '{name}'" in said.replace("\\'", "'"):
            report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"needs {name}")
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)  # after conftest.py has failed the skips
def pytest_runtest_makereport(item):
    return excused((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return excused((yield), collector.config)
