import os

import pytest
from gpus import NO_GPU, cuda_gpu, every_gpu, gpu, opencl, stand_in

__all__ = ["cuda_gpu", "every_gpu", "gpu", "opencl", "stand_in"]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Compile everything afresh, unless MOKOSH_CACHE names a cache to reuse."""
    with pytest.MonkeyPatch.context() as patch:
        if "MOKOSH_CACHE" not in os.environ:
            patch.setenv("MOKOSH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("MOKOSH_BACKEND", "numpy")  # a test that wants a GPU names it
        yield


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    excused = any(reason in str(report.longrepr) for reason in ("needs ../shared", NO_GPU))
    if report.skipped and os.environ.get("CI") and not excused:
        report.outcome = "failed"
        report.longrepr = f"a skip fails in CI: {report.longrepr}"
    return report
