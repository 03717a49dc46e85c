"""The examples reach what they are there to show."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import ROOT, SHARED, assert_close, mokosh

from mokosh.engine import NumpyDevice
from mokosh.loaders.datasets.catalog import SYSTEM_FOLDER


def result_of(example, *args):
    done = mokosh("run", ROOT / "examples" / example, "--result-file", "r.json", *args)
    assert done.returncode == 0, done.stderr
    return json.loads(Path("r.json").read_text())


@pytest.mark.slow
@pytest.mark.skipif(
    not (SYSTEM_FOLDER / "fashion-mnist").is_dir(), reason="needs Debian's dataset-fashion-mnist"
)
def test_fashion_mnist_reaches_88_percent():
    result = result_of("fashion.py")
    assert [epoch["train"]["samples"] for epoch in result["epochs"]] == [54_000] * 15
    assert result["test"]["samples"] == 10_000 and result["test"]["accuracy"] >= 0.88


@pytest.mark.slow
@pytest.mark.skipif(
    not (SYSTEM_FOLDER / "fashion-mnist").is_dir(), reason="needs Debian's dataset-fashion-mnist"
)
def test_fashion_mnist_on_opencl_ends_within_half_a_point_of_the_cpu(opencl):
    opencl()
    ours, cpu = (result_of("fashion.py", "epochs=5", "--backend", x) for x in ("opencl", "numpy"))
    assert (ours["backend"], ours["fallbacks"]) == ("opencl", [])
    assert abs(ours["test"]["accuracy"] - cpu["test"]["accuracy"]) <= 0.005


@pytest.mark.slow
@pytest.mark.skipif(
    not (SYSTEM_FOLDER / "fashion-mnist").is_dir(), reason="needs Debian's dataset-fashion-mnist"
)
def test_fashion_mnist_in_mixed_precision_ends_within_three_tenths_of_a_point(monkeypatch):
    monkeypatch.setenv("MOKOSH_BFLOAT16", "emulated")
    monkeypatch.setenv("MOKOSH_ISA", "avx2")  # Arm's instruction is slow to emulate
    options = ("fashion.py", "epochs=5", "--backend", "numpy", "--precision")
    mixed, exact = (result_of(*options, x)["test"] for x in ("mixed", "float32"))
    assert mixed["loss"] != exact["loss"] and abs(mixed["accuracy"] - exact["accuracy"]) <= 0.003


def test_digits():
    assert result_of("digits.py")["test"]["accuracy"] > 0.96


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-13)])
@pytest.mark.parametrize("numba", [True, False])
def test_kmeans_follows_lloyds_algorithm(dtype, tolerance, numba):
    workflow = runpy.run_path(str(ROOT / "examples/kmeans.py"))["build"](1003, 5, 7, dtype=dtype)
    points, centres = workflow.points.mem.astype(float), workflow.centres.mem.astype(float)
    results = workflow.run(backend=NumpyDevice(numba=numba))
    for _ in range(results["steps"]):
        nearest = ((points[:, None] - centres) ** 2).sum(2).argmin(1)
        centres = np.array([points[nearest == number].mean(0) for number in range(7)])
    assert 10 < results["steps"] < 300
    assert_close(workflow.centres.mem, centres, tolerance)
    assert_close(results["inertia"], ((points - centres[nearest]) ** 2).sum(), tolerance)


def example(name, **options):
    return runpy.run_path(str(ROOT / "examples" / name))["build"](**options)


@pytest.mark.slow
def test_resnet():
    y = np.arange(700) % 10  # the more lines, the higher the class
    lines = np.random.default_rng(0).permuted(np.arange(10) < y[:, None], axis=1)
    x = lines[:, :, None, None].repeat(12, axis=2).repeat(2, axis=1).astype(np.float32)
    np.savez("lines.npz", x=np.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)]), y=y)
    results = example("resnet.py", data="lines.npz", widths=(8, 16), epochs=40).run()
    assert results["epochs"][-1]["valid"]["f1"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings", "least"),
    [("mnist_mlp.py", {}, 0.9852), ("lenet.py", {"epochs": 1}, 0.98)],
)
@pytest.mark.skipif(not (SHARED / "data/mnist").is_dir(), reason="needs ../shared/data/mnist")
def test_the_mnist_examples(name, settings, least):
    trainer = example(name, data=SHARED / "data/mnist", **settings)
    assert trainer.run(save=False)["test"]["accuracy"] > least


@pytest.mark.slow
def test_two_convolutions():
    y = np.arange(1000) % 10  # the brighter, the higher the class
    np.savez("grey.npz", x=np.random.default_rng(0).normal(y, 0.5, (1, 8, 8, 1000)).T, y=y)
    results = example("fashion_conv.py", data="grey.npz", epochs=15, validation=0.2).run()
    assert results["epochs"][-1]["valid"]["accuracy"] > 0.9


def test_autoencoder():
    rng = np.random.default_rng(0)
    np.save("stripes.npy", rng.integers(0, 256, (600, 8, 1, 1), np.uint8).repeat(8, axis=2))
    trainer = example("autoencoder.py", data="stripes.npy", code=12, filters=8, lr=0.01, epochs=30)
    trainer.run()
    images = np.load("stripes.npy")
    assert np.std(trainer.model().predict(images) - images) < images.std() / 3
    assert trainer.model().infer(images, "code")["code"].shape == (600, 12)


def test_gan():
    last = example("gan.py", blobs=4, epochs=4).run()["epochs"][-1]["train"]
    assert last["blobs_found"] == 4 and last["on_target"] > 0.6


@pytest.mark.slow
def test_sobolev_descent_needs_its_reaction_to_match_uneven_masses():
    options = {"count": 300, "features": 64, "steps": 150, "frames": 3}
    plain = example("sobolev.py", reaction=0, **options).run(save=False)
    workflow = example("sobolev.py", **options)
    results = workflow.run(out="run")
    assert results["mmd"] < plain["mmd"] / 3 < results["first_mmd"] / 10
    points, weights = workflow.track.frames[-1]
    assert 0.5 < weights[points[:, 0] < 14.5].sum() < 0.7
    assert Image.open("run/descent.gif").n_frames == 4 and Path("run/end.png").exists()
