"""The time that preparing takes, as networks get deeper and programs longer.

Each is prepared in a process of its own, first with an empty kernel cache and then again.
"""

import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from mokosh import kernels as ops
from mokosh.engine import Array, Graph, NumpyDevice, Plan, gradients
from mokosh.loaders import Dataset, FullBatchLoader
from mokosh.units import SGD, Dense, GlobalAvgPool, ReLU, Trainer

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "resnet.py"))
DEEP_OVER_SHALLOW, MOST_SECONDS, OPS = 8, 30, 20_000


def resnet(depth):
    """The CIFAR network of He et al.: three stages of (depth - 2) / 6 blocks."""
    x = np.random.default_rng(0).standard_normal((200, 32, 32, 3), dtype="f4")
    loader = FullBatchLoader(Dataset.from_arrays(x, np.arange(200) % 10), 64, validation_ratio=0.1)
    blocks = [
        EXAMPLE["block"](width, 2 if width > 16 and not at else 1)
        for width in (16, 32, 64)
        for at in range((depth - 2) // 6)
    ]
    layers = [EXAMPLE["convolution"](16), ReLU().on(to="trunk"), blocks, GlobalAvgPool(), Dense(10)]
    Trainer(loader, layers, solver=SGD(0.1, 0.9)).prepare(backend="numpy", save=False)


def planned(emit):
    with Graph() as graph:
        last = emit(graph)
    assert len(graph.ops) >= OPS
    Plan(graph, NumpyDevice(), keep=[last])


def training(graph):
    """Dense layers, with their gradients and updates."""
    x, weights = Array(np.ones((8, 16)), "f4"), []
    while len(graph.ops) < OPS / 4:
        weights += [Array(np.eye(16), "f4"), Array.zeros(16)]
        x = ops.tanh(x @ weights[-2] + weights[-1])
    for weight, gradient in zip(weights, gradients(ops.sum(x), weights), strict=True):
        weight -= 0.1 * gradient
    return x


def elementwise(graph):
    """One chain, in which no two constants are equal, and so no two kernels."""
    x = Array(np.ones(1000), "f4")
    while len(graph.ops) < OPS:
        x = ops.tanh(x * (1 + len(graph.ops) / OPS) + 0.5)
    return x


def in_place(graph):
    """Sums and updates of a few arrays, at random."""
    rng, arrays = np.random.default_rng(0), [Array(np.ones((8, 16)), "f4") for _ in range(50)]
    while len(graph.ops) < OPS:
        a, b, c = (arrays[at] for at in rng.integers(50, size=3))
        a += ops.mean(b * c, 0)
    return arrays[0]


JOBS = {
    **{f"ResNet-{depth}": lambda depth=depth: resnet(depth) for depth in (20, 56, 110)},
    **{f.__name__: lambda f=f: planned(f) for f in (training, elementwise, in_place)},
}


def main():
    if sys.argv[1:]:
        started = time.perf_counter()
        JOBS[sys.argv[1]]()
        print(time.perf_counter() - started)
        return None
    seconds = {}
    for name in JOBS:
        with tempfile.TemporaryDirectory() as cache:
            command, env = [sys.executable, __file__, name], os.environ | {"MOKOSH_CACHE": cache}
            seconds[name] = [float(subprocess.check_output(command, env=env)) for _ in range(2)]
        print("{:12} {:6.2f} s new, {:6.2f} s known".format(name, *seconds[name]), flush=True)
    ratios = np.divide(seconds["ResNet-110"], seconds["ResNet-20"])
    print("ResNet-110 over ResNet-20: {:.1f} new, {:.1f} known".format(*ratios))
    if ratios.max() > DEEP_OVER_SHALLOW or np.max([*seconds.values()]) > MOST_SECONDS:
        return f"missed: at most {DEEP_OVER_SHALLOW} times, and {MOST_SECONDS} s"
    return None


if __name__ == "__main__":
    sys.exit(main())
