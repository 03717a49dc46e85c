"""What a cluster costs its master in CPU time and memory, and each slave in traffic.

`cluster.py` runs it. Each slave has a network namespace of its own, on a bridge in the master's,
so it needs root and iproute2. This file is also the script that the masters run.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np
import ours
import peers
import psutil

from mokosh import units as u
from mokosh.loaders import Dataset, FullBatchLoader

NETS = peers.NETS | {
    "large": (8, [("dense", 4608), "relu", ("dense", 4608), "relu", ("dense", 10)])
}
MOST_TIME_RATIO, MOST_STATES = 1.5, 4
MOST_TRAFFIC = 1.05  # of what the exchange needs; the rest is headers and messages
MASTER, BRIDGE = "10.214.0.1", "bridge"
MB = 1e6


class Costs(u.Monitor):
    """Of one round, on average, without the first two, which send the weights and warm up.

    The master's namespace has the bridge, which counts its own bytes, and a port for each slave.
    """

    writes, modes = ("cpu", "fetch", "master", "slave"), ("train",)

    def __init__(self, slaves):
        super().__init__()
        self.slaves, self.marks = slaves, []

    def after_step(self, now):
        if now.step % self.slaves == 0:
            cards = psutil.net_io_counters(pernic=True)
            names = [BRIDGE, *(f"port{number}" for number in range(self.slaves))]
            traffic = [cards[name].bytes_sent + cards[name].bytes_recv for name in names]
            self.marks.append([time.process_time(), *traffic])

    def after_epoch(self, now):
        now["fetch"] = time.process_time() - self.marks[-1][0]
        now["cpu"], now["master"], *slaves = np.diff(self.marks[1:], axis=0).mean(axis=0).tolist()
        now["slave"] = max(slaves)


def build(net="mlp", slaves=2, rounds=3):
    """One epoch of random images. A job is one step."""
    batch, spec = NETS[net]
    rng, count = np.random.default_rng(0), slaves * batch
    x, y = rng.random((count + batch, 784), np.float32), np.arange(count + batch) % 10
    loader = FullBatchLoader(Dataset.from_arrays(x, y), batch, validation_ratio=batch / len(x))
    options = {"epochs": 1, "steps_per_epoch": slaves * rounds, "monitors": [Costs(slaves)]}
    return u.Trainer(loader, ours.layers_of(spec), solver=u.SGD(1e-3, momentum=0.9), **options)


def weight_bytes(net):
    widths = [784, *(layer[1] for layer in NETS[net][1] if layer[0] == "dense")]
    return 4 * sum((a + 1) * b for a, b in pairwise(widths))


def ip(line):
    subprocess.run(["ip", *line.split()], check=True)


@contextmanager
def namespaces(slaves):
    """The master's, and each slave's. This machine's own network is left as it is."""
    hub, *others = names = [f"mokosh{os.getpid()}-{number}" for number in range(slaves + 1)]
    with ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns del {name}")
            ip(f"-n {name} link set lo up")
        ip(f"-n {hub} link add name {BRIDGE} up type bridge")
        ip(f"-n {hub} addr add {MASTER}/24 dev {BRIDGE}")
        for number, name in enumerate(others):
            ip(f"-n {hub} link add port{number} type veth peer name card netns {name}")
            ip(f"-n {hub} link set port{number} master {BRIDGE} up")
            ip(f"-n {name} addr add {MASTER[:-1]}{number + 2}/24 dev card")
            ip(f"-n {name} link set card up")
        yield names


def measure(net, slaves, rounds):
    """The figures of Costs, and the master's peak resident "memory" over its whole life."""
    with namespaces(slaves) as (hub, *others), ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())

        def start(namespace, *args):
            command = ["ip", "netns", "exec", namespace, sys.executable, "-m", "mokosh.launcher"]
            command += ["run", __file__, f"net={net}", f"slaves={slaves}", f"rounds={rounds}"]
            command += ["--backend", "numpy", "--threads", "1", *map(str, args)]
            command += ["--credentials", f"{folder}/credentials.pem"]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
            stack.callback(process.kill)
            return process

        options = ["--wait-for", slaves, "--sync-steps", 1, "--job-timeout", 600]
        options += ["--snapshot-seconds", 3600]  # a snapshot is a fetch, which is given apart
        master = start(
            hub, "--listen-address", f"{MASTER}:8786", "--out", f"{folder}/run", *options
        )
        while master.poll() is None and not Path(folder, "credentials.pem").exists():
            time.sleep(0.1)
        for name in others:
            start(name, "--master-address", f"{MASTER}:8786")
        usage = os.wait4(master.pid, 0)[2]
        result = json.loads(Path(folder, "run/result.json").read_text())
    assert result["cluster"]["redone"] == 0 and result["cluster"]["joined"] == slaves
    return result["epochs"][0]["train"] | {"memory": usage.ru_maxrss * 1024}


def time_and_traffic(counts):
    """With n slaves, each sends and receives (n - 1) / n of five arrays the size of the weights:
    its change and moments, and then the merged weights, moments and outer velocities."""
    print("\n| slaves | network | master: ms a job | ms a fetch | kB a job ", end="")
    print("| a slave: MB a round | in weights | of 10 (n - 1) / n |\n" + "|---" * 8 + "|")
    met = True
    for n in counts:
        found = {net: measure(net, n, rounds=2 + 80 // n) for net in ("mlp", "wide")}
        for net, x in found.items():
            weights, needed = x["slave"] / weight_bytes(net), 10 * (n - 1) / n
            cells = [f"{1000 * x['cpu'] / n:.1f}", f"{1000 * x['fetch']:.0f}"]
            cells += [f"{x['master'] / n / 1000:.0f}", f"{x['slave'] / MB:.1f}"]
            cells += [f"{weights:.2f}", f"{weights / needed:.3f}"]
            print(f"| {n} | `{net}` | {' | '.join(cells)} |", flush=True)
            met &= net != "wide" or weights <= MOST_TRAFFIC * needed
        times = [x["cpu"] for x in found.values()]
        met &= max(times) <= MOST_TIME_RATIO * min(times)
    return met


def memory(counts):
    """Python, the compiler and Dask take the same for any model. `mlp` shows how much that is."""
    state = 2 * weight_bytes("large")  # with the moments
    print("\n| slaves | master's peak with `mlp`, MB | with `large` ", end="")
    print(f"| in states of {state / MB:.0f} MB | less that with `mlp` |\n" + "|---" * 5 + "|")
    met = True
    for n in counts:
        least, peak = (measure(net, n, rounds=3)["memory"] for net in ("mlp", "large"))
        sizes = f"{least / MB:.0f} | {peak / MB:.0f}"
        print(f"| {n} | {sizes} | {peak / state:.2f} | {(peak - least) / state:.2f} |", flush=True)
        met &= peak < MOST_STATES * state
    return met
