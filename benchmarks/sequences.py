"""Training speed of ordinary models, beside PyTorch (eager, compiled) and JAX (jitted, scanned).

`twins/in_torch.py` defines the models. `twins/NAME.py` has the same one twice more: `layers()`
gives ours, and `in_jax(rng, scanned)` gives JAX's parameters and its function of them and a
batch, in the form that is quickest. Both take series and images with their channels last.
On images PyTorch races in both memory formats.

With `--precision mixed`, the peers are PyTorch's forms under autocast. With that or `--blas`, our
own float32 kernels race too.
"""

import argparse
import importlib
import statistics
import sys
import time

import numpy as np
import racing
from peers import jax_adamw
from racing import PLAIN, paired_ratio, race

TARGETS = {"gpt": 1.75, "lstm": 1.3, "gru": 1.5, "tcn": 2.0, "resnet20": 2.75, "mobile": 2.5}
GRU_OVER_PYTORCH = 5.0
MIXED_OVER_FLOAT32 = {"gpt": 1.25}
STEPS = {"gpt": 10, "lstm": 15, "gru": 100, "tcn": 30, "resnet20": 2, "mobile": 4}  # in a turn
BATCHES = 200  # in the data set; of images, a tenth
PEERS = ["torch", "torch-compile", "torch-last", "torch-last-compile", "jax", "jax-scan"]
IMAGES = ["resnet20", "mobile"]


def in_mokosh(name, x, y, batch, device):
    from ours import pausing

    from mokosh.loaders import Dataset, FullBatchLoader
    from mokosh.units import AdamW, Trainer

    data = Dataset.from_arrays(x, y, task="classification")
    loader = FullBatchLoader(data, batch, drop_last=True)
    layers = importlib.import_module(f"twins.{name}").layers()
    trainer = Trainer(loader, layers, solver=AdamW(), epochs=10**6)
    pausing(trainer, STEPS[name], backend=device)
    return lambda order: trainer.run()


def in_torch(module, x, y, compiled, channels_last, mixed=False):
    import torch

    x, y = torch.from_numpy(x), torch.from_numpy(y)
    if channels_last:
        module, x = (each.to(memory_format=torch.channels_last) for each in (module, x))
    solver = torch.optim.AdamW(module.parameters(), 1e-3, fused=True)

    def loss(x, y):
        return torch.nn.functional.cross_entropy(module(x).flatten(0, -2), y.flatten())

    loss = torch.autocast("cpu", torch.bfloat16)(loss) if mixed else loss
    loss = torch.compile(loss) if compiled else loss

    def run(order):
        for rows in torch.from_numpy(order):
            solver.zero_grad()
            loss(x[rows], y[rows]).backward()
            solver.step()

    return run


def in_jax(name, x, y, scanned):
    import jax
    import jax.numpy as jnp

    twin = importlib.import_module(f"twins.{name}")
    params, network = twin.in_jax(np.random.default_rng(0), scanned)
    params = jax.tree.map(jnp.float32, params)

    def loss(params, x, y):
        logs = jax.nn.log_softmax(network(params, x))
        return -jnp.take_along_axis(logs, y[..., None], -1).mean()

    def step(state, rows, xs, ys):
        return jax_adamw(state, jax.grad(loss)(state[0], xs[rows], ys[rows]))

    def steps(state, order, xs, ys):
        return jax.lax.scan(lambda state, rows: (step(state, rows, xs, ys), None), state, order)[0]

    one, many = jax.jit(step, donate_argnums=0), jax.jit(steps, donate_argnums=0)
    xs, ys = jnp.asarray(x), jnp.asarray(y)
    state = (params, *(jax.tree.map(jnp.zeros_like, params) for _ in range(2)), jnp.float32(0))

    def run(order):
        nonlocal state
        if scanned:
            state = many(state, order, xs, ys)
        else:
            for rows in order:
                state = one(state, rows, xs, ys)
        jax.block_until_ready(state)

    return run


def batches(name):
    return BATCHES // 10 if name in IMAGES else BATCHES


def contender(name, side, args=racing.DEFAULTS):
    """A function that trains on the rows of `order`, (steps, batch); and that batch size."""
    from twins.in_torch import MODELS, make

    module, x, y, batch = make(name, batches(name) * MODELS[name][1])
    if side.startswith("torch"):
        mixed = args.precision == "mixed"
        return in_torch(module, x, y, "compile" in side, "last" in side, mixed), batch
    if name in ("tcn", *IMAGES):
        x = np.ascontiguousarray(np.moveaxis(x, 1, -1))
    if side.startswith("jax"):
        return in_jax(name, x, y, scanned=side != "jax"), batch
    return in_mokosh(name, x, y, batch, racing.our_device(side, args)), batch


def serve(name, side, args):
    """Answer each line on stdin with one turn's samples per second."""
    (run, batch), rng = contender(name, side, args), np.random.default_rng(0)
    for _ in sys.stdin:
        order = rng.permutation(batches(name) * batch).reshape(-1, batch)[: STEPS[name]]
        start = time.perf_counter()
        run(order)
        print(order.size / (time.perf_counter() - start), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(TARGETS))
    parser.add_argument("--peers", nargs="+", choices=PEERS)
    racing.add_product_options(parser)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.models[0], args.serve, args)
    mixed, own = args.precision == "mixed", racing.plain_contenders(args)
    field = [x for x in PEERS if x.startswith("torch") or not mixed]
    if set(args.peers or ()) - set(field):
        parser.error(f"the peers in mixed precision are {', '.join(field)}")
    sides, missed = ["mokosh", *own, *(args.peers or field)], []
    columns = [*sides, *(["over float32 (range)"] if own else []), "ratio (range)"]
    print(f"| samples a second | {' | '.join(columns)} |")
    print("|---" * (len(columns) + 1) + "|")
    for name in args.models:
        runners = [x for x in sides if name in IMAGES or "last" not in x]
        command = [sys.executable, __file__, name, *racing.product_options(args), "--serve"]
        rates, _ = race(command, runners, args.rounds, lambda: 0)
        ratio, spread = paired_ratio(*(rates[x] for x in runners if x != PLAIN))
        speeds = {x: statistics.median(rates[x]) for x in rates}
        cells = [f"{speeds[x]:,.0f}" if x in speeds else "" for x in sides]
        if own:
            gain, gains = paired_ratio(rates["mokosh"], rates[PLAIN])
            cells.append(f"{gain:.2f} ({gains})")
        print(f"| `{name}` | {' | '.join(cells)} | {ratio:.2f} ({spread}) |", flush=True)
        pytorch = max(speeds.get("torch", 0), speeds.get("torch-compile", 0))
        if mixed:
            if ratio < racing.OVER_AUTOCAST or gain < MIXED_OVER_FLOAT32.get(name, 0):
                missed.append(name)
        elif ratio < TARGETS[name] or (
            name == "gru" and speeds["mokosh"] < GRU_OVER_PYTORCH * pytorch
        ):
            missed.append(name)
    return f"missed: {', '.join(missed)}" if missed else None


if __name__ == "__main__":
    sys.exit(main())
