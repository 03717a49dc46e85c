"""The peers of networks.py on a GPU: the same networks, with the data resident there.

Mokosh's float32 is true float32, so TF32 is off for the peers too. With `mixed`, they multiply in
bfloat16 and keep float32 weights, as Mokosh does.
"""

import peers


def torch_step(batch, layers, x, y, mixed, *, graphed, solver="sgd", device="cuda"):
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    solver, loss = peers.torch_parts(layers, x, y, device, solver=solver)

    def step(indices):
        with torch.autocast(device, torch.bfloat16, enabled=mixed, cache_enabled=not graphed):
            value = loss(indices)
        value.backward()
        solver.step()

    def eager(indices):
        solver.zero_grad()
        step(indices)

    one_step = _graph(torch, batch, solver, eager, step) if graphed else eager

    def run(order):
        for indices in torch.from_numpy(order).to(device):
            one_step(indices)
        torch.get_device_module(device).synchronize()

    return run


def _graph(torch, batch, solver, eager, step):
    """The whole step as one CUDA graph. Capture needs some steps beforehand, on a side stream."""
    chosen, side = torch.arange(batch, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            eager(chosen)
    torch.cuda.current_stream().wait_stream(side)
    solver.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(chosen)

    def replay(indices):
        chosen.copy_(indices)
        graph.replay()

    return replay


def jax_step(batch, layers, x, y, mixed, *, scanned, solver="sgd", device="gpu"):
    import jax

    if jax.default_backend() != device:
        raise SystemExit("JAX sees no GPU. Install it with its CUDA extra.")
    jax.config.update("jax_default_matmul_precision", "bfloat16" if mixed else "float32")
    return peers.jax_step(batch, layers, x, y, scanned, "bfloat16" if mixed else "float32", solver)


PEERS = {
    "torch": lambda *a, **k: torch_step(*a, graphed=False, **k),
    "torch-graph": lambda *a, **k: torch_step(*a, graphed=True, **k),
    "jax": lambda *a, **k: jax_step(*a, scanned=False, **k),
    "jax-scan": lambda *a, **k: jax_step(*a, scanned=True, **k),
}
