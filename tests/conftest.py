import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Compile everything afresh, unless MOKOSH_CACHE names a cache to reuse."""
    with pytest.MonkeyPatch.context() as patch:
        if "MOKOSH_CACHE" not in os.environ:
            patch.setenv("MOKOSH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI") and "needs ../shared" not in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"a skip fails in CI: {report.longrepr}"
    return report
