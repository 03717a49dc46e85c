"""A file of each released format version must open whole. Add files here; never change one."""

from pathlib import Path

import numpy as np
import pytest
from support import assert_close

from mokosh.engine import InputError
from mokosh.engine.storage import load_state, save_state
from mokosh.units import Model

VERSION_1 = Path(__file__).with_name("model-v1.safetensors")
X = np.sin(np.arange(2 * 6 * 6 * 2) ** 1.5).reshape(2, 6, 6, 2) * 9 + 3


def test_version_1():
    model = Model.load(VERSION_1)
    assert model.classes == ["a", "b", "c"]
    assert_close(
        model.probabilities(X),
        [[0.4475815, 0.4556905, 0.0967279], [0.4156506, 0.5374529, 0.0468966]],
        1e-5,
    )


def test_version_2():
    Path("new.csv").write_text("soil,sown,height\nclay,01/02/2026,\nchalk,2026-03-04,7\n")
    ((outputs, _),) = Model.load(
        VERSION_1.with_name("model-v2-table.safetensors")
    ).outputs_for_file("new.csv")
    assert_close(outputs, [[0.227727, 0.395965], [-0.116004, -0.30873]], 1e-5)
    assert_close(
        Model.load(VERSION_1.with_name("model-v2-image.safetensors")).outputs(X),
        [[1.170101, -0.923392], [-0.483294, 2.238909]],
        1e-5,
    )


@pytest.mark.parametrize(
    "change",
    [
        {"layers": [{"type": "os.system", "name": "x", "arguments": {}}]},
        {"layers": [{"type": "Dense", "name": "Dense1", "arguments": {"size": 1}}]},
        {"weights/Dense1/bias": np.zeros(2)},
        {"classes": ["a"]},
        {"dtype": "nonsense"},
    ],
)
def test_a_file_that_makes_no_sense_is_named(change):
    save_state(Path("odd"), load_state(VERSION_1, "model", 1) | change, "model", 1)
    with pytest.raises(InputError, match=r"^odd"):
        Model.load("odd")


def test_a_file_cut_short_is_named():
    Path("cut").write_bytes(VERSION_1.read_bytes()[:-1])
    with pytest.raises(InputError, match="cut is damaged"):
        Model.load("cut")
