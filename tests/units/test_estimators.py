"""`Classifier` and `Regressor`, as scikit-learn's users meet them."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from mokosh.units import Classifier, Regressor


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_scikit_learns_own_checks(kind):
    results = check_estimator(kind(epochs=5, threads=1), on_skip=None, on_fail=None)
    assert [(x["check_name"], x["exception"]) for x in results if x["status"] == "failed"] == []
    assert sum(x["status"] == "passed" for x in results) > 45


@pytest.mark.slow
def test_a_search_over_a_pipeline():
    x, y = load_wine(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), Classifier(epochs=20))
    search = GridSearchCV(pipeline, {"classifier__lr": [1e-9, 1e-2]}, cv=2).fit(x, y)
    assert search.best_params_ == {"classifier__lr": 1e-2} and search.best_score_ > 0.9


def table(count=240):
    rng = np.random.default_rng(0)
    colour, size = rng.choice(["red", "green", "blue"], count), rng.normal(size=count)
    amount = 100 * (colour == "red") + 10 * size
    size[::20] = np.nan
    return {"colour": colour.tolist(), "size": size}, amount


@pytest.mark.sampled(3)
@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frames_with_text_and_gaps(make):
    columns, amount = table()
    frame, labels = make(columns), np.where(amount > 50, "high", "low")
    classifier = pickle.loads(pickle.dumps(Classifier(epochs=20).fit(frame, labels)))
    assert classifier.classes_.tolist() == ["high", "low"]
    assert classifier.score(frame, labels) > 0.98 and list(frame.shape) == [240, 2]


@pytest.mark.slow
def test_several_targets_from_a_shuffled_frame_and_from_its_values():
    columns, amount = table()
    frame = pd.DataFrame(columns).sample(frac=1, random_state=0)
    targets = np.stack([amount, -amount], 1)[frame.index]
    regressor = Regressor().fit(frame, targets)
    assert regressor.score(frame, targets) > 0.95
    with pytest.warns(UserWarning, match="feature names"):
        assert np.allclose(regressor.predict(frame.to_numpy()), regressor.predict(frame), atol=1e-3)


@pytest.mark.slow
def test_a_gap_in_a_matrix_is_itself_a_feature():
    x, y = np.random.default_rng(0).normal(size=(200, 2)), np.arange(200) % 2
    x[y == 1, 0] = np.nan
    assert Classifier(epochs=30).fit(x, y).score(x, y) == 1


def test_without_scikit_learn_only_making_one_fails():
    code = "import sys; sys.modules['sklearn'] = None\nfrom mokosh.units import *\nClassifier()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "line 3" in done.stderr and 'pip install "scikit-learn' in done.stderr
