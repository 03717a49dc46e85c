"""What an open status page costs training, with Chromium on the same cores.

One run of `mlp` goes through short windows, by turns watched and not. In the latter, the browser is
suspended and the run writes no status. Needs the `web` extra, Playwright, and chromium on PATH.
"""

import argparse
import contextlib
import shutil
import statistics
import sys
import tempfile
import time

import peers
import psutil
from bookkeeping import trainer_for
from playwright.sync_api import sync_playwright

from mokosh.launcher.review import reviewing
from mokosh.launcher.web.access import Access
from mokosh.launcher.web.status import StatusPage

MOST_COST, WINDOW_SECONDS = 0.03, 4
QUIET = [
    *("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"),
    *("--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1"),
]


def speed(trainer, watched):
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume() if watched else process.suspend()
    trainer._run_status.state = "running" if watched else "unwatched"
    steps, start = trainer.progress()[0], time.perf_counter()
    time.sleep(WINDOW_SECONDS)
    return (trainer.progress()[0] - steps) / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    rounds, trainer = parser.parse_args().rounds, trainer_for("mlp", peers.N, 10**6)
    with tempfile.TemporaryDirectory(dir=".") as folder, sync_playwright() as playwright:
        trainer.prepare(backend="numpy", out=folder)
        page, path = StatusPage(Access("127.0.0.1", None), 0), trainer.folder.path
        with page.showing(path) as url, reviewing(trainer, path, live=True):
            run = trainer.run_in_background()
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=QUIET
            )
            tab = browser.new_page()
            tab.goto(url)
            speed(trainer, True)
            try:
                pairs = [(speed(trainer, False), speed(trainer, True)) for _ in range(rounds)]
            finally:
                speed(trainer, True)
                run.stop()
            assert int(tab.locator("dd").first.inner_text()) > len(trainer.history) * 0.8
    costs = [1 - watched / alone for alone, watched in pairs]
    low, cost, high = statistics.quantiles(costs)
    print(f"an open page costs {cost:.1%} (quartiles {low:.1%} and {high:.1%})")
    return None if cost < MOST_COST else "the target was missed"


if __name__ == "__main__":
    sys.exit(main())
