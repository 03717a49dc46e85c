"""The recipe for tables: what it learns from, how it validates, and what it says at the end."""

import json
import logging
from pathlib import Path

import numpy as np
import onnxruntime
import pandas
import pytest
from support import in_process

from mokosh import units as u
from mokosh.engine import InputError, RunFolder
from mokosh.launcher.serving.bodies import parse_body
from mokosh.launcher.serving.request_samples import RequestSamples
from mokosh.loaders import Dataset, open_dataset
from mokosh.loaders.tables import parsers
from mokosh.loaders.tables.details.words import is_prose, terms_of
from mokosh.units.recipes.tables.explaining import gives_away
from mokosh.units.recipes.tables.objectives import tweedie_power
from mokosh.units.recipes.tables.recipe import FOR_QUANTITIES

FILLERS = ["the", "parcel", "came", "on", "a", "day", "and", "it", "was", "quite", "very", "so"]


def trained(frame, target="y", **options):
    trainer = u.suitable_trainer(open_dataset(frame, target=target), **options)
    trainer.run(save=False, threads=1)
    return trainer


def best(trainer):
    return trainer.history[trainer.best_epoch - 1]["valid"]


def reviews(rng, count):
    """Whether a review is "good" shows in one of its words, and in nothing else."""
    good = rng.random(count) < 0.5
    words = np.where(good, rng.choice(["Great", "lovely!"], count), "awful")
    texts = [" ".join(rng.permutation([*rng.choice(FILLERS, 6), word])) for word in words]
    return pandas.DataFrame({"review": texts, "y": np.where(good, "good", "bad")})


def shops(rng, count):
    """One target for each thing that a plain sample loses or hides."""
    shop, day = rng.integers(0, 400, count), rng.integers(0, 700, count)
    frame = reviews(rng, count).rename(columns={"y": "praise"})
    frame["shop"] = [f"s{n}" for n in shop]
    frame["opened"] = pandas.Timestamp("2024-01-01") + pandas.to_timedelta(day, "D")
    frame["rooms"] = np.where(rng.random(count) < 0.3, np.nan, rng.integers(1, 4, count))
    age = rng.integers(18, 81, count)
    frame["age"] = np.where(rng.random(count) < 0.02, 9_999_999, age)
    return frame.assign(
        praise=frame.praise == "good",
        odd=shop % 2 == 1,
        weekend=day % 7 > 4,
        unknown=frame.rooms.isna(),
        older=frame.age > 49,
    )


TARGETS = ["praise", "odd", "weekend", "unknown", "older"]


@pytest.mark.slow
def test_it_learns_from_words_rare_values_weekdays_gaps_and_beside_outliers():
    rng = np.random.default_rng(0)
    model, new = trained(shops(rng, 5000), TARGETS, epochs=20).model(), shops(rng, 1000)
    hits = (model.predict(new) == new[TARGETS].to_numpy()).mean(0)
    assert (hits > 0.97).all(), hits


@pytest.fixture(scope="module")
def frame():
    return shops(np.random.default_rng(1), 1500).drop(columns=TARGETS[1:])


@pytest.fixture(scope="module")
def model(frame):
    return trained(frame, "praise", epochs=3).model()


def test_files_frames_records_and_requests_give_the_same_answers(frame, model, capsys):
    rare = model.description.reading["columns"][1]["rare"]
    new = pandas.concat([frame[:40], frame[frame.shop == rare[0]]])
    expected = model.probabilities(new)
    assert (model.predict(new) == new.praise).all()
    model.save("model.safetensors")
    new.to_csv("new.csv", index=False)
    status, out, errors = in_process(capsys, "predict", "model.safetensors", "new.csv")
    assert status == 0 and '"review"' not in errors and rare[0] not in errors
    printed = np.array([line.split(",")[1:] for line in out.splitlines()[1:]], float)
    np.testing.assert_allclose(printed, expected, atol=1e-6)
    records = json.loads(new.to_json(orient="records", date_format="iso"))
    for some in (records[:1], records):
        np.testing.assert_array_equal(model.conform(some), model.conform(new[: len(some)]))
    body = parse_body(json.dumps({"input": records}).encode(), b"application/json")
    (samples,) = RequestSamples([model], body).part(0, 100)
    np.testing.assert_array_equal(samples["x"], model.conform(new))


def test_words_are_exported_as_ids_and_not_as_raw_text(frame, model):
    model.export_onnx("model.onnx")
    given = {"x": model.conform(frame[:50]).astype("f4")}
    (found,) = onnxruntime.InferenceSession("model.onnx").run(["probabilities"], given)
    np.testing.assert_allclose(found, model.probabilities(frame[:50]), atol=1e-5)
    with pytest.raises(InputError, match='"review" into words has no form in ONNX'):
        model.export_onnx("raw.onnx", raw_inputs=True)


@pytest.mark.slow
def test_gaps_and_rare_values_are_exported_raw():
    frame = shops(np.random.default_rng(2), 1500)[["shop", "rooms", "age"]]
    frame["y"] = np.exp(frame.shop.str[1:].astype(int) % 7) * (1 + frame.rooms.isna())
    data = open_dataset(frame, target="y", task="regression")
    trainer = u.suitable_trainer(data, epochs=5)
    trainer.run(save=False, threads=1)
    model = trainer.model()
    model.export_onnx("raw.onnx", raw_inputs=True)
    given = {name: frame[name].to_numpy(float) for name in ("rooms", "age")}
    given["shop"] = frame.shop.str.upper().to_numpy(object)
    (found,) = onnxruntime.InferenceSession("raw.onnx").run(["prediction"], given)
    np.testing.assert_allclose(found, model.predict(frame), rtol=1e-3)
    # A plain sample is a row with no gap and no rare value.
    plain = trainer.loader.data_source.dataset.read_batch(np.arange(50))["x"]
    same = ~plain[:, -2:].any(1)
    np.testing.assert_array_equal(model.conform(plain[:, :-2])[same], model.conform(plain)[same])
    records = frame.dropna()[:20].to_dict("records")
    for record in records:
        np.testing.assert_array_equal(
            model.conform(record), model.conform(pandas.DataFrame([record]))
        )


def test_out_of_fold_figures_do_not_flatter_a_network_that_has_learnt_noise(capsys):
    rng = np.random.default_rng(0)
    noise = pandas.DataFrame(rng.normal(size=(300, 12))).add_prefix("x")
    noise["y"] = rng.choice(["a", "b"], 300)
    trainer = trained(noise, epochs=100, lr=0.005)
    last, folds = trainer.history[-1], trainer.loader.columns["fold"]
    assert np.ptp(np.bincount(folds)) <= 1 and last["valid"]["samples"] == 300
    assert last["train"]["accuracy"] > 0.9 and last["valid"]["accuracy"] < 0.6
    assert last["valid"]["temperature"] > 4 and last["valid"]["loss"] < 0.75
    model, batch = trainer.current_model(), trainer.loader.gather(np.arange(300))
    assert (model.predict(noise) == noise.y).mean() > 0.9
    hits = trainer.held_out_outputs(model, batch).argmax(1) == batch["y"]
    assert hits.mean() < 0.6


@pytest.mark.slow
def test_a_long_tail_is_predicted_in_proportion_and_above_zero():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2500, 3))
    y = np.exp(8 + 1.5 * x[:, 0] + x[:, 1] + rng.normal(0, 0.2, 2500))
    trainer = u.suitable_trainer(Dataset.from_arrays(x[:2000], y[:2000]))
    shares = trainer.run(save=False, threads=1)["columns"]
    found = trainer.model().predict(np.concatenate([x[2000:], [[-1e30] * 3, [1e30] * 3]]))
    assert (found > 0).all() and found.max() <= 1.251 * y.max()
    assert np.median(np.abs(found[:500] / y[2000:] - 1)) < 0.2
    assert list(shares)[:2] == ["0", "1"]


def test_only_long_tails_that_are_never_negative_are_learnt_as_logarithms():
    z = np.random.default_rng(0).normal(size=2000)
    assert tweedie_power(np.exp(2 * z)) == 1.5 and tweedie_power(np.exp(z / 2)) == 1
    assert tweedie_power(np.maximum(z - 1, 0).round()) == 1
    for other in (z + 10, np.exp(z) - 1, np.ones(9), np.stack([np.exp(z), z + 10], 1)):
        assert tweedie_power(other) is None


@pytest.mark.slow
def test_a_run_names_its_columns_and_a_leak_and_resumes_to_the_same_bits(capsys):
    rng = np.random.default_rng(0)
    frame = pandas.DataFrame({"size": rng.normal(size=400), "noise": rng.normal(size=400)})
    frame["y"] = np.where(frame["size"] + rng.normal(size=400) > 0, "left", "stayed")
    frame["letter"] = np.where(frame.y == "left", "farewell", "offer")
    frame.to_csv("t.csv", index=False)
    words = "train", "t.csv", "--target", "y", "--threads", "1", "--out"
    _, out, errors = in_process(capsys, *words, "leaky")
    assert '"letter" alone gives the target away' in errors and 'most: "letter"' in out
    assert json.loads(Path("leaky/result.json").read_text())["leaks"] == ["letter"]
    _, out, errors = in_process(capsys, *words, "run", "--ignore", "letter")
    whole = json.loads(Path("run/result.json").read_text())
    assert not errors and "leaks" not in whole and whole["columns"]["size"] > 0.8
    confusion = np.array(json.loads(Path("run/review.json").read_text())["confusion"])
    accuracy = whole["epochs"][whole["best_epoch"] - 1]["valid"]["accuracy"]
    assert confusion.trace() / 400 == pytest.approx(accuracy)

    stopped = u.suitable_trainer(open_dataset("t.csv", target="y", ignore="letter"))
    stopped.subscribe(lambda x: x.kind == "epoch" and len(stopped.history) == 3 and stopped.stop())
    stopped.run(out="again", threads=1)
    assert not stopped.finished
    for _ in range(2):  # and once more when it has ended
        assert in_process(capsys, *words, "again", "--ignore", "letter", "--resume")[0] == 0
        again = json.loads(Path("again/result.json").read_text())
        assert all(again[key] == whole[key] for key in ("weights_sha256", "columns", "best_epoch"))


@pytest.mark.slow
def test_the_first_trial_of_a_search_is_the_plain_run(capsys):
    x = np.random.default_rng(0).normal(size=100)
    pandas.DataFrame({"x": x, "y": np.sin(3 * x)}).to_csv("t.csv", index=False)
    words = "train", "t.csv", "--epochs", "2", "--threads", "1", "--out"
    assert in_process(capsys, *words, "plain")[0] == 0
    status, out, _ = in_process(capsys, *words, "search", "--optimize", "2")
    assert status == 0 and out.count("task: regression") == out.count("network: ") == 1
    plain, search = (json.loads(Path(x, "result.json").read_text()) for x in ("plain", "search"))
    first = search["trials"][0]
    assert first["settings"] == {"lr": FOR_QUANTITIES.rate, "batch_size": 32}
    assert first["value"] == plain["epochs"][plain["best_epoch"] - 1]["valid"]["loss"]


def test_a_strong_column_is_no_leak_and_a_copy_is():
    rng = np.random.default_rng(0)
    y, noise = rng.normal(size=(2, 1000))
    assert gives_away(np.exp(y)[:, None], y + noise / 50, are_labels=False)
    assert not gives_away((y + noise / 3)[:, None], y, are_labels=False)
    assert gives_away(np.eye(2)[(y > 0).astype(int)], y > 0, are_labels=True)
    assert not gives_away((y + noise / 3)[:, None], y > 0, are_labels=True)
    assert not gives_away(noise[:, None], np.arange(1000) < 2, are_labels=True)
    assert not gives_away(noise[:, None], rng.permutation(1000), are_labels=True)


@pytest.mark.parametrize("order", ["rising", "falling", "shuffled"])
def test_a_table_in_time_order_is_noticed_and_can_be_validated_on_its_end(order, caplog):
    rng = np.random.default_rng(0)
    days = pandas.date_range("2025-01-01", periods=100)
    days = {"rising": days, "falling": days[::-1], "shuffled": rng.permutation(days)}[order]
    frame = pandas.DataFrame({"day": days, "rain": rng.random(100), "y": rng.normal(size=100)})
    with caplog.at_level(logging.INFO, "mokosh"):
        u.suitable_trainer(open_dataset(frame))
    assert ('in the order of "day"' in caplog.text) == (order != "shuffled")
    splits = u.suitable_trainer(open_dataset(frame), validate_on_end=True).loader.splits
    assert len(splits["valid"]) == 20 and len(splits["train"]) == 80
    assert frame.day[splits["valid"]].min() > frame.day[splits["train"]].max()
    with pytest.raises(InputError, match="nothing to validate on"):
        u.suitable_trainer(open_dataset(frame), validate_on_end=True, validation_ratio=0)


def test_a_split_that_is_given_or_asked_for_is_held_out():
    x = np.random.default_rng(0).normal(size=(100, 3))
    given = Dataset.from_arrays(x[:80], x[:80, 0], valid=(x[80:], x[80:, 0]))
    asked = u.suitable_trainer(Dataset.from_arrays(x, x[:, 0]), validation_ratio=0.2)
    for loader in (u.suitable_trainer(given).loader, asked.loader):
        assert len(loader.splits["valid"]) == 20 and (loader.columns["fold"] == -1).all()
        assert not np.intersect1d(loader.splits["train"], loader.splits["valid"]).size


def test_a_program_resumes_and_tests_an_earlier_run_with_the_recipe_that_it_had():
    x = np.random.default_rng(0).normal(size=(100, 3))
    data = Dataset.from_arrays(x[:80], x[:80, 0] > 0, test=(x[80:], x[80:, 0] > 0))
    whole = u.suitable_trainer(data, epochs=4, edition=1).run(save=False, threads=1)
    old = u.suitable_trainer(data, epochs=4, edition=1)
    old.subscribe(lambda event: event.kind == "epoch" and old.stop())
    old.run(out="run", threads=1)
    marker = json.loads(Path("run/run.json").read_text())
    del marker["edition"]
    Path("run/run.json").write_text(json.dumps(marker))
    new, kinds = u.suitable_trainer(data, epochs=4), []
    new.subscribe(lambda event: kinds.append(event.kind))
    assert new.run(out="run", threads=1, resume=True)["weights_sha256"] == whole["weights_sha256"]
    assert kinds.count("epoch") == 3
    assert u.suitable_trainer(data).evaluate("run", threads=1)["test"] == whole["test"]


def test_a_regression_of_the_third_edition_goes_on_with_its_settings():
    x = np.random.default_rng(0).normal(size=(100, 3))
    data, folder = Dataset.from_arrays(x, np.exp(x[:, 0])), RunFolder("run")
    folder.edition = 3
    whole = u.suitable_trainer(data, epochs=3, edition=3).run(save=False, threads=1)
    old = u.suitable_trainer(data, epochs=3, edition=3)
    old.subscribe(lambda event: event.kind == "epoch" and old.stop())
    old.run(out=folder, threads=1)
    new = u.suitable_trainer(data, epochs=3)
    assert (old.solver.weight_decay, new.solver.weight_decay) == (0.15, 0.4)
    resumed = new.run(out="run", threads=1, resume=True)
    assert all(resumed[key] == whole[key] for key in ("weights_sha256", "columns"))

    slave = u.suitable_trainer(data, epochs=3)
    slave.edition = 3
    assert slave.run(save=False, threads=1)["weights_sha256"] == whole["weights_sha256"]


def test_free_text_is_told_from_identifiers_in_any_script():
    for text in ("It came late.", "Пришло очень поздно", "包裹来得很晚了", "पार्सल देर से आया"):
        assert is_prose([text])
    for text in ("C00012", "John Smith", "3f2a-bc-de-ab-77", "01/02/2026 10:00 PM", "a@b.org"):
        assert not is_prose([text] * 2)
    assert terms_of("Call 0800, call") == [
        *("call", "<4 digits>", ",", "0800"),
        *("call <4 digits>", "<4 digits> ,", ", call"),
    ]


def test_no_text_is_lost_in_a_long_column_or_after_an_open_quote(monkeypatch):
    monkeypatch.setattr(parsers, "MOST_WORDS", 50)
    frame = reviews(np.random.default_rng(0), 200)
    frame.loc[[5, 9, 199], "review"] = '"' + frame.review[[5, 9, 199]]
    rows = (f"{y}\t{review}\n" for review, y in frame.to_numpy())
    Path("t.tsv").write_text("y\treview\n" + "".join(rows))
    data = open_dataset("t.tsv")
    assert [data.as_stored(at)["x"]["review"] for at in range(len(data))] == list(frame.review)
    assert data.read_batch(np.arange(200))["x"][:, 0].all()


def test_a_test_table_gives_its_text_as_the_training_table_does():
    frame = reviews(np.random.default_rng(0), 200).assign(size=np.arange(200) % 7)
    Path("data").mkdir()
    frame.to_csv("data/train.csv", index=False)
    frame[frame.columns[::-1]].to_csv("data/test.csv", index=False)
    loader = u.suitable_trainer(open_dataset("data", target="y")).loader
    train, test = (loader.columns["x"][loader.splits[split]] for split in ("train", "test"))
    assert train.shape[1] > 8
    np.testing.assert_array_equal(train, test)
