"""The examples that stand beside a published result: their test error, over three seeds.

Each trains on the whole training set, and is scored once, after its last epoch.
"""

import argparse
import runpy
import statistics
import sys
import time
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"
TO_BEAT = {"mnist_mlp.py": 0.0148, "lenet.py": 0.0094, "fashion_conv.py": 0.068}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", default="mnist", help="a folder with MNIST's files")
    mnist, missed = parser.parse_args().mnist, False
    print("| test error | published | mean | seeds 0, 1, 2 | seconds a run |\n" + "|---" * 5 + "|")
    for name, published in TO_BEAT.items():
        build, start = runpy.run_path(str(EXAMPLES / name))["build"], time.perf_counter()
        data = "fashion-mnist" if "fashion" in name else mnist
        errors = [1 - build(data).run(seed=n, save=False)["test"]["accuracy"] for n in range(3)]
        mean, seconds = statistics.mean(errors), (time.perf_counter() - start) / 3
        missed |= mean >= published
        each = ", ".join(f"{error:.2%}" for error in errors)
        print(f"| `{name}` | {published:.2%} | {mean:.2%} | {each} | {seconds:.0f} |", flush=True)
    return "a target was missed" if missed else None


if __name__ == "__main__":
    sys.exit(main())
