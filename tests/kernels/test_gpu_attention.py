"""Attention on CUDA's tensor cores, under mixed precision."""

import numpy as np
import pytest
from gpus import halved, rounded
from op_cases import Case, attended, attention_case, over
from support import assert_close, compute

from mokosh import kernels as ops
from mokosh import units as u
from mokosh.engine import Array, Graph, NumpyDevice, gradients
from mokosh.engine.gpu.source import GpuTarget
from mokosh.kernels import scaled_dot_product_attention as attention
from mokosh.loaders import Dataset, FullBatchLoader


def heads_of(x):
    return x.reshape(*x.shape[:2], 3, 2, -1).transpose(2, 0, 3, 1, 4)


def with_options(name, queries, length, keys=None, **options):
    def function(q, k, v):
        return attention(q, k, v, keys=None if keys is None else Array(keys), **options)

    return Case(name, function, ((2, 2, queries, 12), (2, 1, length, 12), (2, 1, length, 10)))


def of_temporaries(case):
    """Its operands are then stored in bfloat16."""
    return Case(f"{case.name}-bfloat16", lambda *a: case.function(*(x * 2 for x in a)), case.shapes)


CASES = [
    of_temporaries(attention_case((2,), 75, 90, (32, 32), (2, 1, 90), causal=True)),
    attention_case((2,), 19, 103, (9, 19), (19, 103)),
    of_temporaries(attention_case((), 35, 21, (9, 18))),
    of_temporaries(attention_case((), 70, 70, (128, 128), causal=True)),
    attention_case((), 200, 140, (16, 8), causal=True),
    with_options(
        "dropout", 21, 110, dropout=0.3, keys=np.array([5, 6], np.uint32), causal=True, offset=85
    ),
    with_options("negative offset", 90, 30, causal=True, offset=-70, scale=-0.3),
    of_temporaries(Case("heads", lambda x: attention(*heads_of(x), causal=True), ((2, 37, 96),))),
]


@pytest.mark.sampled(8)
@over(CASES)
def test_values_and_gradients_are_as_near_as_bfloat16_allows(case, mixed_gpu):
    inputs = [rounded(x / 2).astype("f4") for x in case.inputs("float32")]
    exact = compute(case.everything, *inputs, device=NumpyDevice(numba=False))
    found = compute(case.everything, *inputs, device=mixed_gpu)
    for got, wanted in zip(found, exact, strict=True):
        assert_close(got, wanted, 2**-7)
        assert np.abs(got - wanted).max() > 2**-14 * np.abs(wanted).max(), "it ran in float32"


@pytest.mark.slow
@pytest.mark.parametrize("offset", [0, 77, -3])
def test_each_query_sees_exactly_its_keys_and_nothing_of_an_unfilled_cache(offset, mixed_gpu):
    """With equal scores no weight is rounded."""
    rng = np.random.default_rng(0)
    q, (k, v) = np.zeros((70, 16)), rounded(rng.standard_normal((2, 160, 16)))
    mask = rng.random((1, 160)) < 0.8
    expected = attended(q, k, v, mask & np.tri(70, 160, offset, bool))
    k[offset + 70 :] = v[offset + 70 :] = np.nan
    inputs = [*(x.astype("f4") for x in (q, k, v)), mask]
    found = compute(lambda *x: attention(*x, causal=True, offset=offset), *inputs, device=mixed_gpu)
    assert_close(found, expected, 1e-6)


@pytest.mark.slow
def test_huge_scores_and_masks_stay_finite_and_nan_spreads(mixed_gpu):
    q, k, v = rounded(np.random.default_rng(0).standard_normal((3, 9, 8))).astype("f4")
    mask = np.zeros((9, 9), "f4")
    mask[0], mask[1, 4:], mask[2, 5] = np.finfo("f4").min, -1e9, np.nan
    found = compute(attention, q * 2**13, k, v, mask, device=mixed_gpu)
    assert_close(found[0], v.mean(0), 1e-6)
    assert_close(found[1], v[(k[:4] @ q[1]).argmax()], 1e-6)
    assert np.isnan(found[2]).all()
    assert_close(found[3:], v[(q[3:] @ k.T).argmax(1)], 1e-6)


def layer(x, *weights):
    q, k, v = ((x @ w).reshape(2, 20, 2, -1).transpose(0, 2, 1, 3) for w in weights[:3])
    y = attention(q, k, v, causal=True).transpose(0, 2, 1, 3).reshape(x.shape) @ weights[3]
    return gradients(ops.sum(np.tanh(y) * x), weights)


def test_all_between_a_layers_projections_is_bfloat16_unless_a_head_is_too_wide():
    """Queries, keys, values and the output, their four gradients, and that of the projection."""
    assert halved(layer, (2, 20, 32), *[(32, 32)] * 4) == [2 * 20 * 32] * 9
    assert halved(layer, (2, 20, 512), *[(512, 512)] * 4) == [2 * 20 * 512]


@pytest.mark.slow
def test_a_layer_in_bfloat16_is_near_one_in_float32(mixed_gpu):
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(x, np.float32) / 4 for x in ((2, 20, 32), *[(32, 32)] * 4)]
    exact = compute(layer, *inputs, device=NumpyDevice(numba=False))
    for got, wanted in zip(compute(layer, *inputs, device=mixed_gpu), exact, strict=True):
        assert_close(got, wanted, 2**-6)


@pytest.mark.parametrize("width", [8, 64, 96, 112, 128])
def test_every_head_fits_the_shared_memory_of_a_consumer_gpu(width):
    target = GpuTarget(tensor_cores=True, local_bytes=48896, pipeline_bytes=101376)  # sm_86
    x = Array.zeros((512, width))
    with Graph() as graph:
        gradients(ops.sum(attention(x, x, x)), [x])
    kernels = [k for op in graph.ops for k in op.gpu(target) if k.name.startswith("attention")]
    assert len(kernels) == 3
    for kernel in kernels:
        assert kernel.local_bytes <= (101376 if kernel.dynamic_bytes else 48896)


@pytest.mark.slow
def test_a_transformer_and_a_gru_train_as_in_float32(mixed_gpu):
    """Attention, a scan, chained norms and bfloat16 activations meet in one graph."""

    def trained(backend, rate):
        ids = np.random.default_rng(0).integers(0, 21, (48, 10))
        data = Dataset.from_arrays(ids, ids[:, -1] % 3, task="classification")
        layers = [u.Embedding(21, 16), u.TransformerBlock(2), u.GRU(12), u.GlobalAvgPool1d()]
        loader, layers = FullBatchLoader(data, 8), [*layers, u.Dense(3)]
        trainer = u.Trainer(loader, layers, solver=u.SGD(rate), epochs=1)
        assert not trainer.run(backend=backend, save=False)["fallbacks"]
        return trainer.model().outputs(ids)

    start, exact = (trained(NumpyDevice(numba=False), rate) for rate in (1e-30, 0.1))
    error = np.linalg.norm(trained(mixed_gpu, 0.1) - exact) / np.linalg.norm(exact - start)
    assert 2**-14 < error < 2**-5
