"""Two tiers: `pytest` runs the quick tests, and `pytest -m slow` the others."""

import gc
import os
import tempfile
from collections import Counter

import pytest
from gpus import NO_GPU, cuda_gpu, gpu, mixed_gpu, opencl, stand_in

__all__ = ["cuda_gpu", "gpu", "mixed_gpu", "opencl", "stand_in"]

# The files of the release's guard are never edited, so their marks are here.
GUARD_MARKS = {
    "test_a_pages_python_runs": pytest.mark.slow,
    "test_a_program_runs": pytest.mark.slow,
    "test_a_resumed_run_goes_on_from_its_place_and_ends_as_it_did": pytest.mark.sampled(4),
    "test_from_outside_it_is_as_it_was": pytest.mark.sampled(4),
}


def pytest_configure(config):
    for marker in (
        "slow: takes over about 3 s of CPU; runs with -m slow, or by name",
        "sampled(n): every n-th of its cases is quick, and the others are slow",
    ):
        config.addinivalue_line("markers", marker)
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    patch.setenv("MOKOSH_BACKEND", "numpy")  # a test that wants a GPU names it
    # Everything is compiled afresh, unless MOKOSH_CACHE names a cache to reuse. xdist's workers
    # start after this, and so find the variable set.
    if not os.environ.get("MOKOSH_CACHE"):
        cache = tempfile.TemporaryDirectory(prefix="mokosh-cache-", ignore_cleanup_errors=True)
        config.add_cleanup(cache.cleanup)
        patch.setenv("MOKOSH_CACHE", cache.name)


def mark_slow_cases(items):
    seen = Counter()
    for item in items:
        if item.path.parent.name == "release" and item.originalname in GUARD_MARKS:
            item.add_marker(GUARD_MARKS[item.originalname])
        sampled = item.get_closest_marker("sampled")
        if sampled and not item.get_closest_marker("slow"):
            if seen[item.function] % sampled.args[0]:
                item.add_marker(pytest.mark.slow)
            seen[item.function] += 1


@pytest.hookimpl(tryfirst=True)  # before `-m` looks at the marks
def pytest_collection_modifyitems(config, items):
    """Leave the slow tests out, unless `-m` chooses or a node id names them."""
    mark_slow_cases(items)
    if config.option.markexpr:
        return
    start, parts = config.invocation_params.dir, [x.partition("::") for x in config.args]
    named = {(start / file).resolve() for file, _, name in parts if name}
    slow = {x for x in items if x.get_closest_marker("slow") and x.path.resolve() not in named}
    config.hook.pytest_deselected(items=list(slow))
    items[:] = [item for item in items if item not in slow]


def pytest_collection_finish(session):
    """A device that is short of memory collects garbage, which need not go through every import."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_clock(monkeypatch):
    """Puts off all that waits for a device by the clock, and so more often on a busy machine."""
    for name in (
        "engine.gpu.tape.TIMING_SECONDS",
        "engine.graph.plan.SLICE_SECONDS",
        "engine.memory.journal.LEAST_SECONDS",
        "engine.workflow.scheduler.SLICE_SECONDS",
        "units.training.lookback.PATIENCE",
        "units.training.metrics.LOOK_SECONDS",
    ):
        monkeypatch.setattr(f"mokosh.{name}", 1e9)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    reasons = ("needs ../shared", NO_GPU, "needs a processor with")
    excused = any(reason in str(report.longrepr) for reason in reasons)
    if report.skipped and os.environ.get("CI") and not excused:
        report.outcome = "failed"
        report.longrepr = f"a skip fails in CI: {report.longrepr}"
    return report
