"""Training speed on the reference networks, beside PyTorch, JAX and the machine's limit.

Every contender lives in a process of its own, and they take short turns. The figure is the median
over rounds of our speed divided by that of the fastest peer in the same round.
"""

import argparse
import ast
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import peers

TARGETS = {"mlp": 1.4, "wide": 1.0, "lenet": 1.4, "vgg": 1.0}
HOPELESS = 5  # a peer this many times slower than another is timed once: its turns take minutes
SETTLE_SECONDS = 0.25  # long enough for the last contender's threads to stop spinning


def serve(net, contender):
    """Answer each line on stdin with one turn's samples per second."""
    batch, layers = peers.NETS.get(net) or ast.literal_eval(net)
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((peers.N, 28, 28, 1), np.float32), rng.integers(0, 10, peers.N)
    steps = max(3, min(peers.N // batch, int(2e10 / peers.flops(layers) / batch)))
    if contender in peers.PEERS:
        run = peers.PEERS[contender](batch, layers, x, y)
    else:
        import ours

        from mokosh.engine import NumpyDevice

        device = NumpyDevice(numba=contender == "mokosh")
        turn = ours.trainer_slice(batch, layers, x, y, steps, backend=device)
    for _ in sys.stdin:
        order = rng.permutation(peers.N)[: steps * batch].reshape(steps, batch)
        start = time.perf_counter()
        if contender in peers.PEERS:
            run(order)
        samples = order.size if contender in peers.PEERS else turn()
        print(samples / (time.perf_counter() - start), flush=True)


def race(net, contenders, rounds, limit):
    """Each contender's samples per second in each round, and the limit measured beside them."""
    command = [sys.executable, __file__, net, "--serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = {name: subprocess.Popen([*command, name], **pipes) for name in contenders}

    def turn(name):
        time.sleep(SETTLE_SECONDS)
        print(file=workers[name].stdin, flush=True)
        answer = workers[name].stdout.readline()
        if not answer:
            sys.exit(f"{name} failed on {net}. The peers need `pip install '.[peers]'`.")
        return float(answer)

    try:
        for name in contenders:  # compiling and warming up
            turn(name)
        first = {name: turn(name) for name in contenders}
        best = max(first[name] for name in contenders[1:])
        hopeless = [name for name in contenders[1:] if first[name] * HOPELESS < best]
        rates, limits = {name: [] for name in contenders}, []
        for number in range(rounds):
            for name in contenders[:: 1 if number % 2 else -1]:
                rates[name].append(first[name] if name in hopeless else turn(name))
            limits.append(limit())
        return rates, statistics.median(limits)
    finally:
        for worker in workers.values():
            worker.communicate()


def build_limit(folder):
    program, source = Path(folder, "peak"), Path(__file__).with_name("peak.c")
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", program], check=True)
    return lambda: float(subprocess.check_output([program]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(peers.NETS), help="names or literals")
    parser.add_argument("--peers", nargs="+", default=list(peers.PEERS), choices=list(peers.PEERS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--no-numba", action="store_true", help="time the plain numpy path")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.nets[0], args.serve)

    us, missed = "mokosh-numpy" if args.no_numba else "mokosh", False
    print(f"| GFLOP/s | {us} | {' | '.join(args.peers)} | limit | ratio (range) |")
    print("|---" * (len(args.peers) + 4) + "|")
    with tempfile.TemporaryDirectory() as folder:
        limit = build_limit(folder)
        for net in args.nets:
            rates, peak = race(net, [us, *args.peers], args.rounds, limit)
            work = peers.flops((peers.NETS.get(net) or ast.literal_eval(net))[1]) / 1e9
            ratios = [ours / max(theirs) for ours, *theirs in zip(*rates.values(), strict=True)]
            speeds = " | ".join(f"{statistics.median(x) * work:.0f}" for x in rates.values())
            ratio, spread = statistics.median(ratios), f"{min(ratios):.2f}-{max(ratios):.2f}"
            print(f"| `{net}` | {speeds} | {peak:.0f} | {ratio:.2f} ({spread}) |", flush=True)
            missed |= ratio < (0.5 if args.no_numba else TARGETS.get(net, 0))
    return "a target was missed" if missed else None


if __name__ == "__main__":
    sys.exit(main())
