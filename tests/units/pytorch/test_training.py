"""Modules in a Trainer, in a loop of one's own, and in a model."""

import copy
import importlib
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from support import ROOT, assert_close
from trainers import At, Crash, X, digest, simple

from mokosh import units as u
from mokosh.engine import Array, Graph, InputError, NumpyDevice, Plan
from mokosh.engine.workflow.jobs import Executor, use_executor
from mokosh.kernels import trace
from mokosh.loaders import Dataset, FullBatchLoader, SequenceLoader
from mokosh.units.solvers.groups import kinds_of
from mokosh.units.training.sharing import Sharing

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from torch_modules import Net  # noqa: E402

sys.path.append(str(ROOT / "benchmarks"))
from twins.in_torch import MODELS, make  # noqa: E402

RNG = np.random.default_rng(0)
IMAGES, LABELS = RNG.standard_normal((22, 2, 6, 6)) * 2 + 1, np.arange(22) % 3


def small_cnn(*more):
    torch.manual_seed(0)
    parts = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), *more, nn.Flatten(), nn.Linear(64, 3)
    return nn.Sequential(*parts)


def loader_of(x, y, batch=8, **options):
    task = "classification" if y.dtype.kind == "i" else "regression"
    data = Dataset.from_arrays(x, y, task=task)
    return FullBatchLoader(data, batch, **{"shuffle": False, "dtype": "float64"} | options)


def stepped(module, x, y, batch, loss, solver=lambda x: torch.optim.SGD(x, 0.05), epochs=1):
    """A copy in float64, after PyTorch has trained it on the same batches."""
    module = copy.deepcopy(module).double()
    solver = solver(module.parameters())
    for start in [*range(0, len(x), batch)] * epochs:
        solver.zero_grad()
        rows = slice(start, start + batch)
        loss(module(torch.tensor(x[rows])), torch.tensor(y[rows])).backward()
        solver.step()
    return module.eval()


def assert_same_weights(ours, theirs, tolerance=1e-9):
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for key, tensor in theirs.state_dict().items():
        np.testing.assert_allclose(ours.state_dict()[key], tensor, 0, tolerance, err_msg=key)


def trained(layers, loader, **options):
    trainer = u.Trainer(loader, layers, **{"solver": u.SGD(0.05), "epochs": 1} | options)
    trainer.run(save=False)
    return trainer


def test_a_trainer_takes_pytorchs_steps_on_the_data_as_it_is():
    module = small_cnn()
    before, layer = copy.deepcopy(module), u.from_torch(module)
    model = trained([layer], loader_of(IMAGES, LABELS), epochs=2).model()
    expected = stepped(module, IMAGES, LABELS, 8, F.cross_entropy, epochs=2)
    assert_same_weights(layer.trained(), expected)
    assert_same_weights(module, before, 0)
    for count in (1, 5):
        theirs = expected(torch.tensor(IMAGES[:count])).detach()
        assert_close(model.outputs(IMAGES[:count]), theirs, 1e-12)
    assert_same_weights(model.layers[0].trained(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_twenty_steps_of_a_benchmark_end_at_pytorchs_weights(name):
    batch = 4 if name in ("resnet20", "mobile") else 2
    module, x, y, _ = make(name, 20 * batch - 1)
    # With smaller images, the last norms have so few values that PyTorch differs from itself.
    x = x[..., :32, :32] if x.ndim == 4 else x[..., :32] if name == "tcn" else x
    y = np.arange(len(y)) % 10 if y.ndim == 1 else y
    x, layer = x.astype(float) if x.dtype.kind == "f" else x, u.from_torch(module)
    trained([layer], loader_of(x, y, batch), solver=u.SGD(0.001, 0.9))

    def loss(outputs, y):
        return F.cross_entropy(outputs.flatten(0, -2), y.flatten())

    expected = stepped(module, x, y, batch, loss, lambda x: torch.optim.SGD(x, 0.001, 0.9))
    assert_same_weights(layer.trained(), expected)


class Focal(nn.Module):
    def forward(self, scores, labels):
        each = F.cross_entropy(scores, labels, reduction="none")
        return ((1 - torch.exp(-each)) ** 2 * each).sum() / len(labels)


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("head", "y", "loss", "figure"),
    [
        (lambda: nn.Linear(3, 3), LABELS, Focal(), "accuracy"),
        (lambda: nn.Linear(3, 9), LABELS * 4, nn.CrossEntropyLoss(), "loss"),
        (lambda: Net(lambda m, x: x[:, 0]), LABELS * 5.0, nn.SmoothL1Loss(), "rmse"),
        (lambda: Net(lambda m, x: x[:, 0]), LABELS % 2, lambda a, b: BCE(a, b.to(a)), "accuracy"),
        (lambda: nn.Unflatten(1, (3, 1)), LABELS[:, None].repeat(1, 1), F.cross_entropy, "loss"),
    ],
)
def test_a_loss_may_be_written_in_pytorch(head, y, loss, figure):
    module = nn.Sequential(small_cnn(), head())
    if isinstance(module[1], nn.Unflatten):  # a label for each position, with the classes second
        module.append(Net(lambda m, x: torch.cat([x, -x], 2)))
        y = np.stack([LABELS, LABELS[::-1]], 1)
    layer = u.from_torch(module)
    trainer = trained([layer], loader_of(IMAGES, y), loss=u.from_torch(loss))
    assert_same_weights(layer.trained(), stepped(module, IMAGES, y, 8, loss))
    assert figure in trainer.history[0]["train"]


BCE = F.binary_cross_entropy_with_logits


def coder():
    def forward(m, x):
        mean, spread = m.encode(x.flatten(1)).chunk(2, 1)
        picture = m.decode(mean * spread.exp()).view_as(x)
        return {"picture": picture, "mean": mean, "spread": spread, "size": mean.square().mean()}

    torch.manual_seed(0)
    return Net(forward, encode=nn.Linear(72, 4), decode=nn.Linear(2, 72), unused=nn.Linear(1, 1))


def test_several_outputs_get_keys_and_the_module_runs_once():
    def loss(picture, x, mean, spread):
        return F.mse_loss(picture, x) + (mean**2 - spread).sum(1).mean() * 0.1

    module, images = coder(), IMAGES * 0.2
    layer = u.from_torch(module)
    losses = [
        u.from_torch(loss).as_loss("picture", "x", "mean", "spread"),
        u.from_torch(torch.mean).as_loss("size", weight=0.5),
    ]
    loader = FullBatchLoader(Dataset.from_arrays(images), 8, shuffle=False, dtype="float64")
    keys = ["picture", "mean", "spread", "size"]
    model = trained([layer.on("x", to=keys)], loader, loss=losses).model()

    def whole(y, x):
        return loss(y["picture"], x, y["mean"], y["spread"]) + y["size"] * 0.5

    expected = stepped(module, images, images, 8, whole)
    assert_same_weights(layer.trained(), expected)
    theirs = expected(torch.tensor(images))
    assert_close(model.predict(images), theirs["picture"].detach(), 1e-12)
    model.save("coder.safetensors")
    for custom in ([], [u.from_torch(module)]):
        mean = u.Model.load("coder.safetensors", custom_layers=custom).infer(images, "mean")["mean"]
        assert_close(mean, theirs["mean"].detach(), 1e-12)


def test_a_module_that_mixes_its_samples_is_loaded_with_or_without_its_code():
    module = Net(lambda m, x: m.net(x - x.mean(0)), net=nn.Linear(4, 2))
    u.Model.from_layers(u.from_torch(module), [4]).save("net.safetensors")
    for layers in ([], [u.from_torch(module)]):
        model = u.Model.load("net.safetensors", custom_layers=layers)
        for rows in (5, 2, 37):
            x = RNG.standard_normal((rows, 4), np.float32)
            assert_close(model.outputs(x), module(torch.tensor(x)).detach(), 1e-6)


def test_inputs_go_by_name_and_ids_stay_whole():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(5, 3)

        def forward(self, tokens, cache=None, real=None):
            return None, (self.words(tokens) * real[..., None]).sum(1)

    class Samples:
        def __len__(self):
            return 22

        def __getitem__(self, at):
            return {"x": tokens[at], "real": real[at], "y": LABELS[at]}

    tokens, real, module = RNG.integers(0, 5, (22, 4)), RNG.random((22, 4)) < 0.7, Tagger()
    layer = u.from_torch(module, inputs=["tokens", "real"])
    model = trained([layer.on("x", "real")], FullBatchLoader(Samples(), 8)).model()
    expected = layer.trained()(torch.tensor(tokens), real=torch.tensor(real))[1].detach()
    assert_close(model.outputs({"x": tokens, "real": real}), expected, 1e-6)
    assert_close(u.from_torch(layer.trained())(tokens, None, real=real)[1], expected, 1e-6)


def test_modes_and_frozen_parts():
    module = small_cnn(nn.Dropout(0.5))
    module[1].eval()
    module[0].weight.requires_grad = False
    layer = u.from_torch(module)
    trained([layer], loader_of(IMAGES, LABELS, dtype="float32"))
    before, after = module.state_dict(), layer.trained().state_dict()
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed == {"0.bias", "1.weight", "1.bias", "5.weight", "5.bias"}
    x = IMAGES.astype("f4")
    assert not np.array_equal(layer(x), layer(x))
    assert_close(layer(x, training=False), layer.trained()(torch.tensor(x)).detach(), 1e-5)
    resting = u.from_torch(module.eval())
    assert np.array_equal(resting(x), resting(x))
    resting(x, training=True)
    assert resting.trained()[1].num_batches_tracked == 1


def test_a_traced_step_of_ones_own():
    module = small_cnn()
    layer, loss, solver = u.from_torch(module), u.from_torch(nn.CrossEntropyLoss()), u.SGD(0.05)
    step = trace(lambda x, y: solver.minimize(loss(layer(x), y)))
    for start in (0, 8, 16):
        step(IMAGES[start : start + 8], LABELS[start : start + 8])
    assert_same_weights(layer.trained(), stepped(module, IMAGES, LABELS, 8, F.cross_entropy))


def test_no_decay_knows_the_modules_kinds():
    layer = u.from_torch(small_cnn())
    layer(IMAGES)
    kinds = {key: sorted(kinds_of(x)) for key, x in layer.parameters.items()}
    assert (kinds["0.weight"], kinds["1.weight"], kinds["4.bias"]) == ([], ["norms"], ["biases"])


@pytest.mark.slow
def test_a_module_for_one_batch_size_is_right_or_refused():
    def forward(m, x):
        y = m.net(x)
        return y if len(x) > 6 else -y

    module = Net(forward, net=small_cnn())
    with pytest.raises(InputError, match=r"the batch's size \(test_training.py, line"):
        trained([u.from_torch(module)], loader_of(IMAGES, LABELS))
    layer = u.from_torch(module)
    model = trained([layer], loader_of(IMAGES, LABELS, drop_last=True)).model()
    for count in (3, 7):
        expected = layer.trained()(torch.tensor(IMAGES[:count])).detach()
        assert_close(model.outputs(IMAGES[:count]), expected, 1e-12)


def noisy(*monitors, **options):
    torch.manual_seed(0)
    parts = nn.Conv2d(6, 4, 2), nn.BatchNorm2d(4), nn.Dropout(0.2), nn.Flatten(), nn.Linear(20, 3)
    layers = [u.from_torch(nn.Sequential(*parts))]
    return simple(*monitors, layers=layers, solver=u.AdamW(0.01), **options)


@pytest.mark.slow
def test_a_killed_run_goes_on_to_the_same_bits_and_its_model_needs_no_pytorch():
    def crash():
        raise Crash

    alone, killed = noisy(), noisy()
    killed.insert(At(20, crash), after=killed.metrics)
    with pytest.raises(Crash):
        killed.run(out="run", snapshot_seconds=0)
    resumed = noisy()
    resumed.insert(At(20, lambda: None), after=resumed.metrics)
    assert resumed.run(out="run", resume=True)["weights_sha256"] == digest(alone)

    np.save("x.npy", X[:5])
    code = (
        "import sys; sys.modules['torch'] = None; import numpy as np; "
        "from mokosh.units import Model; "
        "np.save('y.npy', Model.load('run').outputs(np.load('x.npy')))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    best = alone.model().layers[0].trained()
    assert_close(np.load("y.npy"), best(torch.tensor(X[:5])).detach(), 1e-5)


def test_its_steps_can_be_shared_as_jobs():
    plain, shared = (noisy(loader={"dtype": "float64"}, epochs=1) for _ in range(2))
    use_executor(shared, Executor(Sharing(True, 1, 3)))
    for trainer in (plain, shared):
        trainer.run(save=False)
    assert_same_weights(shared.layers[0].trained(), plain.layers[0].trained(), 1e-6)


@pytest.mark.slow
def test_it_trains_on_a_gpu_backend(opencl):
    layer = u.from_torch(module := small_cnn())
    loader = loader_of(IMAGES, LABELS)
    u.Trainer(loader, [layer], solver=u.SGD(0.05), epochs=1).run(backend=opencl(), save=False)
    assert_same_weights(layer.trained(), stepped(module, IMAGES, LABELS, 8, F.cross_entropy))


def test_bytes_reach_a_module_that_takes_them():
    pixels = RNG.integers(0, 256, (22, 4), np.uint8)
    layer = u.from_torch(Net(lambda m, x: m.net(x.float() / 255), net=nn.Linear(4, 3)))
    model = trained([layer], loader_of(pixels, LABELS, dtype="float32")).model()
    assert_close(model.outputs(pixels), layer.trained()(torch.tensor(pixels)).detach(), 1e-6)
    halves = u.Model.from_layers(layer, [4]).outputs(pixels / 2)
    assert_close(halves, layer.trained()(torch.tensor(pixels / 2)).detach(), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gru", "tcn"])
def test_a_benchmark_launches_what_its_twin_in_our_layers_does(name):
    module, x, *_ = make(name, 2)
    turned = x if name == "gru" else np.ascontiguousarray(np.moveaxis(x, 1, -1))
    twin = u.Sequential(importlib.import_module(f"twins.{name}").layers())

    def launches(layer, x):
        with Graph() as graph:
            u.SGD().minimize(np.sum(layer(Array(x)) ** 2))
        return Counter(x.name for x in Plan(graph, NumpyDevice()).launches)

    extra = launches(u.from_torch(module), x) - launches(twin, turned)
    assert extra.keys() <= {"map_2x256x6", "map_1x2x64"}  # the input, turned; and a first state


@pytest.mark.slow
def test_a_loss_leaves_out_the_padding_of_ragged_sequences():
    sequences = [RNG.integers(0, 5, n) for n in (2, 5, 3, 4, 5, 1)]

    def loss_of(loss):
        torch.manual_seed(0)
        loader = SequenceLoader(sequences, sequences, batch_size=6)
        return trained([u.from_torch(nn.Embedding(5, 5))], loader, loss=loss).history[0]["train"]

    ours = loss_of(u.from_torch(lambda scores, y: F.cross_entropy(scores.transpose(1, 2), y)))
    assert ours["loss"] == pytest.approx(loss_of(u.CrossEntropy())["loss"], 1e-5)


@pytest.mark.slow
def test_buffers_of_any_kind_pass_through_jobs_snapshots_and_model_files():
    def forward(m, x):
        return m.net(
            ((x.flatten(2) * m.gain).mean(2)[:, None] + m.hidden).softmax(2).mean(1) * m.kept
        )

    def trainer():
        torch.manual_seed(0)
        parts = {"hidden": torch.full((6, 6), -np.inf).triu(1), "kept": torch.arange(6) < 5}
        parts["lowest"] = torch.tensor([torch.finfo().min, 0.1])
        module = Net(forward, net=nn.Linear(6, 3), gain=nn.Parameter(torch.tensor(1.0)), **parts)
        found = simple(layers=[u.from_torch(module)], epochs=2)
        use_executor(found, Executor(Sharing(True, 3, 2)))
        return found

    (first := trainer()).run(out="run")
    module = first.model().layers[0].trained()
    assert module.hidden[0, 1] == -np.inf and module.gain != 1
    assert torch.equal(module.lowest, torch.tensor([torch.finfo().min, 0.1]))
    assert_close(u.Model.load("run").outputs(X[:5]), module(torch.tensor(X[:5])).detach(), 1e-5)
    assert (
        trainer().run(out="run", resume=True)["weights_sha256"] == first.results()["weights_sha256"]
    )


def test_a_part_of_pytorch_in_the_place_of_ours_is_told_the_way():
    module, pairs = nn.Linear(4, 2), [(np.ones(4), at % 2) for at in range(8)]
    for wrong, way in [
        ({"layers": module}, r"not PyTorch's Linear. .*\[from_torch\(module\)\]"),
        ({"layers": nn.Sequential(module)}, "the whole module"),
        ({"loss": nn.MSELoss()}, "loss=from_torch"),
        ({"solver": torch.optim.Adam(module.parameters())}, "solver=AdamW"),
        ({"loader": torch.utils.data.DataLoader(pairs)}, r"FullBatchLoader\(data\)"),
        ({"loader": Dataset.from_arrays(np.ones((8, 4)))}, r"a data set. .*Loader\(data\)"),
    ]:
        right = {"loader": FullBatchLoader(pairs), "layers": u.from_torch(module)}
        with pytest.raises(InputError, match=way):
            u.Trainer(**right | wrong)
