"""Measures clusters. It needs the `cluster` extra. Name the parts to run, or none for all:

speed     two slaves beside one, and beside PyTorch's DistributedDataParallel; needs `peers`
accuracy  what slaves learn of Fashion-MNIST
costs     the master's CPU time for a job, and each slave's traffic; needs root
memory    the master's, with 100 MB of weights; needs root, and 1.5 GB for each slave

This file is also the script that the masters run.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cluster_costs
import numpy as np
import ours
import peers

from mokosh import units as u
from mokosh.loaders import FullBatchLoader, open_dataset

LEAST_SPEEDUP, MOST_LOSS, MOST_LOSS_OF_16 = 1.6, 0.5, 1.0  # losses are in points of accuracy
NETS = peers.NETS | {
    "batch norm": (64, [("dense", 128), "bn", "relu", ("dense", 64), "bn", "relu", ("dense", 10)])
}


def build(net="lenet", epochs=3):
    batch, spec = NETS[net]
    loader = FullBatchLoader(open_dataset("fashion-mnist"), batch, validation_ratio=0.1)
    solver = u.AdamW() if net == "batch norm" else u.SGD(0.01, momentum=0.9)
    return u.Trainer(loader, ours.layers_of(spec), solver=solver, epochs=epochs)


def run(*args):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "mokosh.launcher", "run", __file__, *map(str, args)]
        command += ["--backend", "numpy", "--threads", "1", "--out", folder]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(folder, "result.json").read_text())


def our_rate(slaves):
    """The first epoch is left out: it measures the slaves."""
    flags = ["--workers", slaves] if slaves else []
    later = [x["train"] for x in run(*flags)["epochs"][1:]]
    return sum(x["samples"] for x in later) / sum(x["seconds"] for x in later)


def ddp_rank(rank, count, meeting, steps=400):
    import torch
    from torch import distributed

    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{meeting}", world_size=count, rank=rank)
    batch, layers = NETS["lenet"]
    rng = np.random.default_rng(rank)
    x, y = peers.samples(peers.SHAPE)
    solver, loss = peers.torch_parts(layers, x, y, wrap=torch.nn.parallel.DistributedDataParallel)
    for step, picks in enumerate(torch.from_numpy(rng.integers(peers.N, size=(20 + steps, batch)))):
        if step == 20:
            start = time.perf_counter()
        solver.zero_grad()
        loss(picks).backward()
        solver.step()
    print(steps * batch / (time.perf_counter() - start))
    distributed.destroy_process_group()


def ddp_rate(count):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--ddp", str(count), f"{folder}/meeting"]
        options = {"stdout": subprocess.PIPE, "env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}}
        ranks = [subprocess.Popen([*command, str(rank)], **options) for rank in range(count)]
        return sum(float(rank.communicate()[0]) for rank in ranks)


def speed(rounds):
    print("| `lenet`, samples a second | one | two | ratio (range) |\n|---|---|---|---|")
    ratios = {}
    for name, rate in (("Mokosh", our_rate), ("PyTorch DDP, gloo", ddp_rate)):
        pairs = [{n: rate(n) for n in ((1, 2), (2, 1))[turn % 2]} for turn in range(rounds)]
        each = [pair[2] / pair[1] for pair in pairs]
        one, two = (statistics.median(pair[n] for pair in pairs) for n in (1, 2))
        ratios[name], spread = statistics.median(each), f"{min(each):.2f}-{max(each):.2f}"
        print(f"| {name} | {one:,.0f} | {two:,.0f} | {ratios[name]:.2f} ({spread}) |", flush=True)
    return ratios["Mokosh"] >= LEAST_SPEEDUP


def accuracy(seeds=3):
    print("\n| test accuracy | one process | 4 slaves | 16 shards |\n|---|---|---|---|")
    met = True
    for net, options in (("mlp", ["--sync-steps", 50]), ("batch norm", [])):
        many = ["--workers", 2, "--deterministic", "--shards", 16, *options]
        means = [
            100
            * np.mean(
                [
                    run(f"net={net}", "epochs=5", "--seed", n, *x)["test"]["accuracy"]
                    for n in range(seeds)
                ]
            )
            for x in ([], ["--workers", 4, *options], many)
        ]
        print(f"| {net} | {' | '.join(f'{x:.2f}' for x in means)} |", flush=True)
        met &= means[1] >= means[0] - MOST_LOSS
        met &= net != "batch norm" or means[2] > means[0] - MOST_LOSS_OF_16
    return met


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=["speed", "accuracy", "costs", "memory"])
    parser.add_argument("--rounds", type=int, default=5, help="for speed")
    parser.add_argument(
        "--slaves", type=int, nargs="+", default=[2, 4, 8], help="for costs, memory"
    )
    parser.add_argument("--ddp", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.ddp:
        return ddp_rank(int(args.ddp[2]), int(args.ddp[0]), args.ddp[1])
    parts = {
        "speed": lambda: speed(args.rounds),
        "accuracy": accuracy,
        "costs": lambda: cluster_costs.time_and_traffic(args.slaves),
        "memory": lambda: cluster_costs.memory(args.slaves),
    }
    met = [parts[name]() for name in args.parts]
    return None if all(met) else "a target was missed"


if __name__ == "__main__":
    sys.exit(main())
