"""A model gives the same by every way in, and at every size of batch."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from support import GuardedDevice, assert_close
from trainers import NAMES, X, simple

from mokosh import units as u
from mokosh.engine import InputError, NumpyDevice
from mokosh.loaders import Dataset


@pytest.fixture
def model():
    layers = [u.Conv2d(4, 3), u.BatchNorm(), u.ReLU(), u.Dense(3)]
    simple(data=Dataset.from_arrays(X[..., :1], NAMES), layers=layers, epochs=1).run(out="run")
    return u.Model.load("run", device=NumpyDevice())


def test_any_form_and_count_of_samples(model):
    x = np.round(X[..., :1]).clip(0, 255)
    expected = u.Model.load("run", device=GuardedDevice()).outputs(x.tolist())
    for count in (1, 2, 16, 17, 65, 256, 257, 403):
        some = x[:count]
        for given in (
            some,
            some.astype(np.uint8),
            some.reshape(count, -1),
            np.asfortranarray(some),
        ):
            assert_close(model.outputs(given), expected[:count], 1e-5)
    assert model.outputs(x[:0]).shape == (0, 3)
    assert (model.predict(x) == np.array(model.classes)[model.probabilities(x).argmax(1)]).all()


def test_results_are_the_callers_own_and_threads_may_share_a_model(model):
    samples = [X[at : at + 1, ..., :1] for at in range(400)]
    alone = [model.outputs(x) for x in samples]
    assert len({x.tobytes() for x in alone}) > 300
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(model.outputs, samples)), alone)


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_plain_array_is_still_checked(model, bad):
    x = X[:5, ..., :1].copy()
    x[3, 2, 1] = bad
    with pytest.raises(InputError, match=r"sample 3 holds -?(nan|inf) at \[2, 1, 0\]"):
        model.predict(x)


def test_onnx_is_in_the_form_that_runtimes_do_quickly(model):
    model.export_onnx("m.onnx")
    kinds = [node.op_type for node in onnx.load("m.onnx").graph.node]
    assert kinds[0] == "Reshape" and {"Softmax", "ArgMax"} <= set(kinds) and "Sub" not in kinds
    (found,) = onnxruntime.InferenceSession("m.onnx").run(["outputs"], {"x": X[:9, ..., :1]})
    assert_close(found, model.outputs(X[:9, ..., :1]), 1e-5)
