import numpy as np
import pytest
from support import GuardedDevice, assert_close

from mokosh import kernels as ops
from mokosh.engine import Countdown, InputError, Unit, Workflow
from mokosh.loaders import (
    Dataset,
    FullBatchLoader,
    MeanSubtractor,
    RangeNormalizer,
    WhiteningNormalizer,
)

X = np.arange(23 * 6, dtype=np.uint8).reshape(23, 2, 3)
Y = np.arange(23) % 3


class Collect(Unit):
    def __init__(self, feed):
        self.link_attrs(feed, "batch", "indices", "rows", "epoch_ended")
        self.seen = []

    def run(self):
        arrays = {**self.batch, "indices": self.indices}
        live = {key: array.mem[: self.rows.mem].copy() for key, array in arrays.items()}
        self.seen.append({**live, "ended": bool(self.epoch_ended)})


def prepared(feed, steps, seed=0):
    workflow, collect, countdown = Workflow(), Collect(feed), Countdown(steps)
    workflow.end.link_from(workflow.loop(feed, collect, countdown, until=countdown.done))
    workflow.prepare(seed=seed, backend=GuardedDevice())
    return workflow, collect.seen


def batches(feed, steps, seed=0):
    workflow, seen = prepared(feed, steps, seed)
    workflow.run()
    workflow.device.check()
    return seen


def joined(seen, key):
    return np.concatenate([batch[key] for batch in seen])


def loaded(x, y=None, seed=0, task=None, **options):
    loader = FullBatchLoader(Dataset.from_arrays(x, y, task=task), **options)
    loader.load(seed)
    return loader


@pytest.mark.parametrize("on_device", [True, False])
def test_every_sample_comes_once_an_epoch_in_a_seeded_order(on_device):
    def loader():
        return FullBatchLoader(
            Dataset.from_arrays(X, Y), 10, normalizer="none", on_device=on_device
        )

    seen = batches(loader(), 6)
    assert [(len(b["x"]), b["ended"]) for b in seen] == [(10, False), (10, False), (3, True)] * 2
    order = joined(seen, "indices")
    assert sorted(order[:23]) == sorted(order[23:]) == list(range(23))
    assert (order[:23] != order[23:]).any()
    assert (joined(seen, "x") == X[order]).all() and (joined(seen, "y") == Y[order]).all()
    assert (joined(batches(loader(), 6), "indices") == order).all()
    assert (joined(batches(loader(), 6, seed=1), "indices") != order).any()


def test_drop_last_no_shuffle_and_a_batch_larger_than_the_data():
    data = Dataset.from_arrays(X)
    seen = batches(FullBatchLoader(data, 10, drop_last=True, shuffle=False), 4)
    assert joined(seen, "indices").tolist() == [*range(20)] * 2 and "y" not in seen[0]
    seen = batches(FullBatchLoader(data, 1000, drop_last=True), 2)
    assert [(len(b["x"]), b["ended"]) for b in seen] == [(23, True)] * 2


def test_anyone_may_fill_the_index_buffer():
    loader = FullBatchLoader(Dataset.from_arrays(X, Y), 4)
    workflow, seen = prepared(loader, 2)
    with pytest.raises(InputError, match=r"\[0, 23\)"):
        loader.fill([23])
    loader.fill([5, 5, 22, 0, 9])
    workflow.run()
    assert [batch["indices"].tolist() for batch in seen] == [[5, 5, 22, 0], [9]]


def test_pinned_data_is_not_copied_and_bytes_stay_bytes():
    loader = FullBatchLoader(Dataset.from_arrays(X, Y), 4)
    batches(loader, 1)
    assert np.shares_memory(loader._pinned["x"].mem, X)


def test_subclasses_replace_the_data_and_either_gather():
    class Own(FullBatchLoader):
        def load_data(self):
            return Dataset.from_arrays(X, Y, test=(X[:2], Y[:2]))

    class OnHost(Own):
        def gather(self, indices):
            return {**super().gather(indices), "x": -X[indices % 23].astype(float)}

    class OnDevice(Own):
        def emit_gather(self, indices):
            batch = super().emit_gather(indices)
            return {**batch, "x": -ops.cast(batch["x"], "f4")}

    for kind in (OnHost, OnDevice):
        loader = kind(batch_size=10, normalizer=MeanSubtractor(1))
        seen = batches(loader, 3)
        assert (joined(seen, "x") == -1.0 - X[joined(seen, "indices")]).all()
        assert (batches(kind(normalizer=None).feed("test"), 1)[0]["x"] == -1.0 * X[:2]).all()


def test_a_dataset_needs_only_length_and_items():
    class Lazy(Dataset):
        def __len__(self):
            return 5

        def __getitem__(self, index):
            return {"x": [index, 1], "y": "ab"[index % 2], "weight": index / 2, "file": "a.png"}

    (batch,) = batches(FullBatchLoader(Lazy(), shuffle=False), 1)
    assert batch["y"].tolist() == [0, 1, 0, 1, 0] and batch["weight"].tolist() == [
        0,
        0.5,
        1,
        1.5,
        2,
    ]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["10", "2", "b", "2"], ["2", "10", "b"]),
        ([7, -1, 7, 100], [-1, 7, 100]),
        ([True, False, True, True], [False, True]),
        (np.array([3, "x", (1, 2), 3], object), [3, (1, 2), "x"]),
    ],
)
def test_labels_of_any_type_are_mapped_once_for_all_splits(labels, classes):
    loader = FullBatchLoader(Dataset.from_arrays(X[:2], labels[:2], test=(X[:2], labels[2:])))
    loader.load()
    assert loader.classes == classes
    assert [classes[number] for number in loader.columns["y"]] == list(labels)


def test_floats_are_targets_unless_the_task_says_otherwise():
    assert loaded(X, Y * 1.0).classes is None and loaded(X, Y, task="regression").classes is None
    assert loaded(X, Y * 0.5, task="classification").classes == [0, 0.5, 1]
    loader = FullBatchLoader(Dataset.from_arrays(X, Y * 1e6 + 5), 23, shuffle=False)
    (batch,) = batches(loader, 1)
    assert_close([batch["y"].mean(), batch["y"].std()], [0, 1], 1e-6)
    assert_close(loader.target_normalizer.invert(batch["y"])[:, 0], Y * 1e6 + 5, 1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_validation_is_stratified_with_each_class_on_both_sides(seed):
    rng = np.random.default_rng(seed)
    sizes, ratio = rng.integers(2, 60, rng.integers(1, 7)), rng.choice([0.01, 0.1, 0.5, 0.99])
    y = np.repeat(np.arange(len(sizes)), sizes)
    splits = loaded(np.zeros(len(y)), y, seed, validation_ratio=ratio).splits
    assert sorted([*splits["train"], *splits["valid"]]) == list(range(len(y)))
    held = np.bincount(y[splits["valid"]])
    assert ((held >= 1) & (held < sizes) & (np.abs(held - sizes * ratio) < 1)).all()


def test_validation_ratio_keeps_drops_or_redraws_the_data_sets_own_split():
    data = Dataset.from_arrays(X[:15], Y[:15], valid=(X[15:20], Y[15:20]), test=(X[20:], Y[20:]))
    for ratio, sizes in [(None, [15, 5, 3]), (0, [20, 0, 3]), (0.5, [10, 10, 3])]:
        loader = FullBatchLoader(data, validation_ratio=ratio)
        loader.load()
        assert [len(split) for split in loader.splits.values()] == sizes
        assert loader.splits["test"].tolist() == [20, 21, 22]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        *[
            (lambda r=r: loaded(X, Y, validation_ratio=r), r"validation_ratio must be .*\[0, 1\)")
            for r in (1, -0.1, np.nan, "0.1", True)
        ],
        (
            lambda: loaded(X[:3], ["a", "a", "rare"], validation_ratio=0.1),
            'class "rare" has only one',
        ),
        (lambda: loaded(X, Y, batch_size=0), "batch_size must be a whole number"),
        (lambda: loaded(X, Y[:5]), "23 rows of x but 5 of y"),
        (lambda: loaded([[1, 2], [3]]), r"sample 1 has shape \(1,\)"),
        (lambda: loaded([[1, 2], [3, np.nan]]), r"x: sample 1 holds nan at \[1\]"),
        (lambda: loaded([[1e300]]), "no finite float32"),
        (lambda: loaded([["1", "one"]]), "x must hold numbers.*one"),
        (lambda: loaded(X[:2], [1.0, np.inf]), "y: sample 1 holds inf"),
        (lambda: loaded(X[:2], ["a", None]), "sample 1 has no label"),
        (lambda: loaded(X[:0]), "must have 1 to"),
        (lambda: loaded(X, normalizer="standart"), 'Did you mean "standard"'),
        (lambda: loaded(X, normalizer=MeanSubtractor([1, 2])), "does not fit samples"),
        (lambda: FullBatchLoader(X).load(), "needs a Dataset, not ndarray"),
        (lambda: FullBatchLoader().load(), "override load_data"),
    ],
)
def test_bad_data_is_named(make, message):
    with pytest.raises(InputError, match=message):
        make()


def features():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((400, 4)) @ rng.standard_normal((4, 4)) * [1, 2, 3, 4] + 50
    return x[:300], x[300:] * 100


@pytest.mark.parametrize(
    ("normalizer", "statistic", "expected"),
    [
        ("none", lambda x: x, features()[0]),
        ("range", lambda x: [x.min(), x.max(), np.sum(x.max(0) > 0.999)], [-1, 1, 1]),
        (RangeNormalizer(0, 5), lambda x: [x.min(), x.max()], [0, 5]),
        ("feature_range", lambda x: [x.min(0), x.max(0)], [[-1] * 4, [1] * 4]),
        ("standard", lambda x: [x.mean(0), x.std(0)], [[0] * 4, [1] * 4]),
        ("auto", lambda x: [x.mean(0), x.std(0)], [[0] * 4, [1] * 4]),
        (MeanSubtractor([1, 2, 3, 4]), lambda x: x, features()[0] - [1, 2, 3, 4]),
        (WhiteningNormalizer(1e-12), lambda x: x.T @ x / len(x), np.eye(4)),
    ],
)
def test_normalizers_learn_from_training_alone_and_invert(normalizer, statistic, expected):
    train, test = features()
    data = Dataset.from_arrays(train, test=test)
    loader = FullBatchLoader(data, 300, normalizer=normalizer, shuffle=False, dtype="float64")
    (batch,) = batches(loader, 1)
    assert_close(statistic(batch["x"]), expected, 1e-7)
    assert_close(loader.normalizer.apply(train), batch["x"], 1e-12)
    assert_close(loader.normalizer.invert(loader.normalizer.apply(test)), test, 1e-12)


@pytest.mark.parametrize("name", ["range", "feature_range", "standard", "whiten"])
@pytest.mark.parametrize("value", [0.0, 0.1, 1e9])
def test_constant_data_is_only_shifted(name, value):
    x = np.full((7, 2), value)
    assert np.abs(loaded(x, normalizer=name).normalizer.apply(x + 1) - 1).max() < 1e-6


def test_the_default_normalizer_treats_images_by_channel():
    images = np.random.default_rng(0).integers(0, [256, 10, 99], (50, 4, 5, 3)).astype(np.uint8)
    (batch,) = batches(FullBatchLoader(Dataset.from_arrays(images), 50, shuffle=False), 1)
    assert_close(batch["x"], (images - images.mean((0, 1, 2))) / images.std((0, 1, 2)), 1e-6)
    assert loaded(images.reshape(50, -1)).normalizer.scale.shape == ()
