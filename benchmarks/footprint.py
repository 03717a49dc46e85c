"""What a user of `mokosh run examples/fashion.py` waits for, its peak memory and its accuracy.

Needs Linux or macOS, and Fashion-MNIST on the system or within reach.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mokosh.loaders.catalog import locate

SCRIPT = Path(__file__).parent.parent / "examples" / "fashion.py"


def measure(folder, name, data):
    out = Path(folder, name)
    command = [sys.executable, "-m", "mokosh.launcher", "run", SCRIPT, f"data={data}", "--out", out]
    command += ["--backend", "numpy"]
    start = time.perf_counter()
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env={**os.environ, "MOKOSH_CACHE": folder}
    )
    # The first epoch's line is an upper bound for the first step.
    times = [time.perf_counter() - start for line in process.stdout if line.startswith("epoch")]
    _, status, usage = os.wait4(process.pid, 0)
    total = time.perf_counter() - start
    assert status == 0
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    accuracy = json.loads((out / "result.json").read_text())["test"]["accuracy"]
    print(f"| {name} | {times[0]:.1f} s | {total:.1f} s | {megabytes:.0f} MB | {accuracy:.2%} |")


if __name__ == "__main__":
    print("| kernel cache | first epoch done | whole run | peak memory | test accuracy |")
    print("|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name in ("empty", "filled"):
            measure(folder, name, locate("fashion-mnist"))
