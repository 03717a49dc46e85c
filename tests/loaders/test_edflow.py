"""edflow's meta data sets and views."""

import sys
from pathlib import Path

import numpy as np
import pytest
from support import facts_of, write_folder, write_image

from mokosh.engine import InputError
from mokosh.loaders import MetaDataset, open_dataset

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 5, 7, 3), np.uint8)
POINTS = np.arange(6 * 17 * 3, dtype=np.int64).reshape(6, 17, 3)
META = b"""
description: Six people
loaders: {pid: category, extra/depth: np}
loader_kwargs:
  image: {support: "-1->1", root: images}
  pid: {categories: [ann, bo]}
"""


@pytest.fixture(autouse=True)
def base():
    """Written byte by byte, as edflow's documentation has it."""
    for at, pixels in enumerate(PIXELS):
        write_image(f"base/images/{at}.png", pixels)
        np.save(f"base/{at}.npy", np.full(2, at))
    write_folder("base", {"meta.yaml": META})
    labels = {
        "image:image-*-6-*-<U5.npy": np.array([f"{at}.png" for at in range(6)]).tobytes(),
        "kps-*-6x17x3-*-int64.npy": POINTS.tobytes(),
        "pid-*-6-*-uint8.npy": bytes([0, 1] * 3),
    }
    write_folder("base/labels", labels)
    write_folder(
        "base/labels/extra",
        {"depth-*-6-*-str.npy": np.array([f"{at}.npy" for at in range(6)]).tobytes()},
    )


def test_a_sample():
    data = open_dataset("base")
    sample = data[3]
    assert (len(data), data.meta["description"], sample["index_"], sample["pid"]) == (
        6,
        "Six people",
        3,
        "bo",
    )
    assert np.abs(sample["image"] - (PIXELS[3] / 127.5 - 1)).max() < 1e-6
    assert sample["extra"]["depth"].tolist() == [3, 3]
    raw = sample["labels_"]
    assert (raw["image_"], raw["pid_"], raw["extra"]) == ("3.png", 1, {"depth_": "3.npy"})
    assert (raw["kps"] == POINTS[3]).all() and (data.labels["kps"] == POINTS).all()


def test_what_to_train_on():
    found = facts_of("base")
    assert (found["shape"], found["classes"]) == ([5, 7, 3], ["ann", "bo"])
    assert facts_of("base", input="kps", target="pid")["shape"] == [17, 3]
    assert facts_of("base", input="extra/depth", target="kps")["target_shape"] == [17, 3]


def test_views_and_writing():
    labels = {"first": [4, 0], "picks": {"clips": [[0, 1, 2], [3, 4, 5]]}, "word": ["a", "bc"]}
    MetaDataset.write(
        "view", labels, base="base", views={"pair": ["first", "first"], "clip": "picks/clips"}
    )
    names = {
        path.relative_to("view/labels").as_posix() for path in Path("view/labels").rglob("*.npy")
    }
    assert names == {"first-*-2-*-int64.npy", "picks/clips-*-2x3-*-int64.npy", "word-*-2-*-<U2.npy"}
    sample = MetaDataset("view")[1]
    assert [frame["index_"] for frame in sample["clip"]] == [3, 4, 5]
    assert sample["pair"][1]["pid"] == "ann" and sample["labels_"]["word"] == "bc"
    assert facts_of("view", input="clip/2/image", target="clip/0/pid")["classes"] == ["ann", "bo"]
    assert (
        MetaDataset.write("deeper", {"view": [1]}, base="view")[0]["view"]["clip"][0]["index_"] == 3
    )
    with pytest.raises(InputError, match="already holds a data set"):
        MetaDataset.write("view", labels)
    with pytest.raises(InputError, match=r'in the view "view", indices must be .* \[0, 6\)'):
        MetaDataset.write("astray", {"view": [6]}, base="base")


@pytest.mark.parametrize(
    "meta", ["loaders: {pid: theirs.double}", "base_dset: theirs.Base\nviews: pid"]
)
def test_an_import_path_is_followed_only_when_allowed(meta, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "theirs", raising=False)
    Path("theirs.py").write_text(
        "open('ran', 'w').close()\ndouble = lambda x: 2 * x\nBase = lambda: [0, 2]"
    )
    Path("base/meta.yaml").write_text(meta + "\nloader_kwargs: {image: {root: images}}")
    with pytest.raises(InputError, match="pass --allow-imports"):
        open_dataset("base")
    assert not Path("ran").exists()
    sample = open_dataset("base", allow_imports=True)[1]
    assert sample.get("view", sample.get("pid")) == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels/big-*-6x1000000000000-*-float32.npy", b"1234", "its 4 bytes are not"),
        ("labels/objects-*-6-*-object.npy", bytes(48), "plain values"),
        ("labels/short-*-2-*-uint8.npy", b"12", "labels of one length"),
        ("meta.yaml", b"loaders: {pdi: category}", 'no label "pdi"'),
        (
            "meta.yaml",
            b"a: !!python/object/apply:os.getcwd []",
            "could not determine a constructor",
        ),
        (
            "meta.yaml",
            b"base_dset: mokosh.loaders.MetaDataset\nbase_kwargs: {root: .}",
            "lead back here",
        ),
    ],
)
def test_a_bad_file_is_named(name, content, message):
    Path("base", name).write_bytes(content)
    with pytest.raises(InputError, match=f"^base.*{message}"):
        open_dataset("base")
