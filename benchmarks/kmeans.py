"""examples/kmeans.py beside the same steps in numpy, taking turns in one process."""

import runpy
import statistics
import time
from pathlib import Path

import numpy as np

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "kmeans.py"))
STEPS, ROUNDS = 20, 9


def numpy_steps(points, centres):
    """Both products go to BLAS, which is several times quicker than np.add.at or bincount."""
    numbers = np.arange(len(centres))[:, None]
    for _ in range(STEPS + 1):
        distance = points @ (-2 * centres.T)
        distance += (centres**2).sum(1)
        member = (numbers == distance.argmin(1)).astype(points.dtype)
        sizes = member.sum(1, keepdims=True)
        centres = np.where(sizes > 0, member @ points / np.maximum(sizes, 1), centres)
    return centres


def timed(function, *args):
    time.sleep(0.25)  # for the other side's threads to stop spinning
    start = time.perf_counter()
    function(*args)
    return (time.perf_counter() - start) / (STEPS + 1)


def compare(count, dimensions, clusters, dtype):
    points = EXAMPLE["blobs"](count, dimensions, clusters, dtype)
    pairs = []
    for _ in range(ROUNDS):
        workflow = EXAMPLE["KMeans"](points, points[:clusters], STEPS, look_every=STEPS)
        workflow.prepare(backend="numpy", save=False)
        workflow.results = dict  # the summary is no part of the steps
        pairs.append((timed(workflow.run), timed(numpy_steps, points, points[:clusters])))
    assert workflow.move.step == STEPS + 1
    assert np.abs(workflow.centres.mem - numpy_steps(points, points[:clusters])).max() < 0.1
    ours, theirs = (statistics.median(times) * 1e3 for times in zip(*pairs, strict=True))
    ratio = statistics.median(b / a for a, b in pairs)
    print(
        f"| {count:,} x {dimensions} | {clusters} | {dtype} |",
        f"{ours:.2f} | {theirs:.2f} | {ratio:.1f} |",
    )


if __name__ == "__main__":
    print("| points | clusters | type | mokosh, ms a step | numpy | ratio |\n" + "|---" * 6 + "|")
    for shape in [(2_000, 8, 5), (100_000, 32, 16), (20_000, 256, 64)]:
        for dtype in ("float32", "float64"):
            compare(*shape, dtype)
