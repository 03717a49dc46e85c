"""Networks as graphs, the layers and solvers for them, and layers of one's own."""

import numpy as np
import pytest
from support import GuardedDevice, assert_close
from trainers import NAMES, Keyed, X, digest, hook, simple

from mokosh import kernels as ops
from mokosh import units as u
from mokosh.engine import Array, Graph, InputError, MokoshError, NumpyDevice, Plan, WorkflowError
from mokosh.loaders import Dataset, FullBatchLoader

torch = pytest.importorskip("torch", reason="needs `pip install '.[peers]'`")
nn, functional = torch.nn, torch.nn.functional
RNG = np.random.default_rng(1)


def loader_of(batch=17, dtype="float64", **columns):
    raw = {"normalizer": None, "target_normalizer": None, "shuffle": False}
    return FullBatchLoader(Keyed(**columns), batch, dtype=dtype, **raw)


def batches(epochs, size, *columns):
    for _ in range(epochs):
        yield from zip(*(torch.tensor(x).split(size) for x in columns), strict=True)


def leaves(trainer, **options):
    trainer.prepare(save=False, **{"backend": GuardedDevice()} | options)
    return {k: torch.tensor(x, requires_grad=True) for k, x in trainer.weights().items()}


def assert_same_weights(ours, theirs, tolerance=1e-10):
    for key, values in ours.items():
        assert_close(values, theirs[key].detach(), tolerance)


def dense(w, name, x):
    return x.flatten(1) @ w[f"{name}/weights"] + w[f"{name}/bias"]


def everything():
    return [
        u.Conv2d(8, 3, padding=1, groups=2, name="grouped").on(to="skip"),
        u.Conv2d(8, 3, 2, 1, groups=8, name="depthwise"),
        u.LayerNorm(name="norm"),
        u.ConvTranspose2d(8, 3, 2, 1, 1, name="up"),
        u.Add().on(..., "skip"),
        u.AvgPool(2).on(to="small"),
        u.Upsample(2, "bilinear").on(to="smooth"),
        u.Upsample(2).on("small"),
        u.Concat().on(..., "smooth"),
        u.Tanh(),
        u.Reshape(-1).on(to="image"),
        u.Embedding(11, 4, name="words").on("words"),
        u.LayerNorm(2, name="sentence"),
        u.Reshape([20]),
        u.Concat().on("image", ...),
        u.Dense(3, name="head"),
    ]


def everything_in_pytorch(w, x, words):
    def conv(function, name, h, *args, **options):
        filters = w[f"{name}/weights"].permute(3, 2, 0, 1)
        return function(h, filters, w[f"{name}/bias"], *args, **options)

    skip = conv(functional.conv2d, "grouped", x.permute(0, 3, 1, 2), 1, 1, groups=2)
    h = conv(functional.conv2d, "depthwise", skip, 2, 1, groups=8).permute(0, 2, 3, 1)
    h = functional.layer_norm(h, [8], w["norm/scale"], w["norm/shift"]).permute(0, 3, 1, 2)
    small = functional.avg_pool2d(conv(functional.conv_transpose2d, "up", h, 2, 1, 1) + skip, 2)
    both = [functional.interpolate(small, None, 2, mode) for mode in ("nearest", "bilinear")]
    image = torch.cat(both, 1).tanh().permute(0, 2, 3, 1).flatten(1)
    text = w["words/weights"][words]
    text = functional.layer_norm(text, [5, 4], w["sentence/scale"], w["sentence/shift"])
    return dense(w, "head", torch.cat([image, text.flatten(1)], 1))


COLUMNS = {
    "x": RNG.standard_normal((40, 4, 6, 4)),
    "words": RNG.integers(11, size=(40, 5)),
    "y": RNG.integers(3, size=40),
}


def check_everything(device, dtype, tolerance):
    loader = loader_of(dtype=dtype, **COLUMNS)
    trainer = u.Trainer(loader, everything(), solver=u.SGD(0.02, 0.5), epochs=2)
    w = {
        k: x.detach().double().requires_grad_() for k, x in leaves(trainer, backend=device).items()
    }
    solver = torch.optim.SGD(w.values(), 0.02, 0.5)
    for x, words, y in batches(2, 17, *COLUMNS.values()):
        solver.zero_grad()
        functional.cross_entropy(everything_in_pytorch(w, x, words), y).backward()
        solver.step()
    trainer.run()
    assert_same_weights(trainer.weights(), w, tolerance)
    expected = everything_in_pytorch(w, torch.tensor(COLUMNS["x"]), torch.tensor(COLUMNS["words"]))
    assert_close(trainer.model().outputs(COLUMNS), expected.detach(), tolerance)


@pytest.mark.parametrize("numba", [True, False])
def test_a_graph_of_every_new_layer_with_two_inputs_follows_pytorch(numba):
    check_everything(GuardedDevice(numba=numba), "float64", 1e-10)


def test_that_graph_on_a_gpu(gpu):
    check_everything(gpu(), "float32", 1e-4)


SOLVERS = {
    "adagrad": (
        lambda **k: u.AdaGrad(0.1, weight_decay=0.1, **k),
        "Adagrad",
        {"weight_decay": 0.1},
    ),
    "adadelta": (lambda **k: u.AdaDelta(0.1, 0.8, **k), "Adadelta", {"rho": 0.8}),
    "rmsprop": (lambda **k: u.RMSprop(0.1, **k), "RMSprop", {}),
    "rmsprop-centered": (
        lambda **k: u.RMSprop(0.1, 0.9, momentum=0.5, centered=True, weight_decay=0.1, **k),
        "RMSprop",
        {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1},
    ),
    "adamw": (lambda **k: u.AdamW(0.1, **k), "AdamW", {}),
}


def check_solver(name, device, dtype, tolerance, clip_norm=None, accumulate=1, average=None):
    ours, kind, options = SOLVERS[name]
    x, y = COLUMNS["x"][:, 0, 0], COLUMNS["y"]
    solver = ours(clip_norm=clip_norm, accumulate=accumulate, average=average)
    layers = [u.Dense(5), u.Tanh(), u.Dense(3)]
    trainer = u.Trainer(loader_of(dtype=dtype, x=x, y=y), layers, solver=solver, epochs=5)
    w = {
        k: x.detach().double().requires_grad_() for k, x in leaves(trainer, backend=device).items()
    }
    theirs, mean, norms = getattr(torch.optim, kind)(w.values(), 0.1, **options), {}, []
    for step, (xs, ys) in enumerate(batches(5, 17, x, y), 1):
        outputs = dense(w, "Dense2", dense(w, "Dense1", xs).tanh())
        (functional.cross_entropy(outputs, ys) / accumulate).backward()
        if step % accumulate == 0:
            norms.append(nn.utils.clip_grad_norm_(w.values(), clip_norm or np.inf))
            theirs.step()
            theirs.zero_grad()
            share = max(1 - (average or 0), 1 / len(norms))
            mean = {k: torch.lerp(mean.get(k, v), v, share).detach() for k, v in w.items()}
    trainer.run()
    assert clip_norm is None or min(norms) < clip_norm < max(norms)
    assert_same_weights(trainer.weights(), w, tolerance)
    outputs = dense(mean, "Dense2", dense(mean, "Dense1", torch.tensor(x)).tanh())
    assert_close(trainer.model().outputs(x), outputs, tolerance)


@pytest.mark.parametrize("name", SOLVERS)
def test_solvers_follow_pytorch(name):
    check_solver(name, GuardedDevice(), "float64", 1e-10)


@pytest.mark.parametrize(
    "options",
    [{"clip_norm": 0.4}, {"accumulate": 2}, {"average": 0.7}, {"average": 1, "accumulate": 4}],
    ids=str,
)
def test_clipping_accumulation_and_averaging_follow_pytorch(options):
    check_solver("adamw", GuardedDevice(), "float64", 1e-10, **options)


@pytest.mark.parametrize("name", ["adagrad", "adadelta", "rmsprop-centered"])
def test_all_of_those_at_once_on_a_gpu(name, gpu):
    limit = {"adagrad": 0.3, "adadelta": 0.6, "rmsprop-centered": 0.4}[name]
    check_solver(name, gpu(), "float32", 1e-4, clip_norm=limit, accumulate=2, average=0.7)


def test_two_models_with_shared_frozen_layers_weighted_losses_and_a_gradient_penalty():
    class Penalty(u.Loss):
        def measure(self, outputs, batch):
            return ops.mean((ops.sum(outputs**2, 1) - 1) ** 2)

    x, z = RNG.standard_normal((2, 40, 3))
    maker, fixed, critic = u.Dense(3, name="g"), u.Dense(4, name="f").freeze(), u.Dense(1, name="d")
    layers = [
        maker.on("z", to="fake"),
        [fixed, u.Tanh(), critic.on(to="a")],
        [fixed.on("x"), u.Tanh(), critic.on(to="b")],
        u.Gradient().on("b", "x", to="slope"),
    ]
    fooling = [u.BinaryCrossEntropy().on("a", 1), u.MSE(name="near").on("fake", "x", weight=0.3)]
    judging = [
        u.BinaryCrossEntropy().on("a", 0),
        u.MSE().on("b", 1),
        Penalty().on("slope", 0, weight=2),
    ]
    solvers = [u.SGD(0.1).trains([maker], fooling), u.AdamW(0.05).trains([fixed, critic], judging)]
    trainer = u.Trainer(loader_of(x=x, z=z), layers, solver=solvers, epochs=2, predicts="fake")
    w = leaves(trainer)
    groups = [[w[f"{name}/weights"], w[f"{name}/bias"]] for name in "gd"]
    theirs = [torch.optim.SGD(groups[0], 0.1), torch.optim.AdamW(groups[1], 0.05)]
    totals = []
    for xs, zs in batches(2, 17, x, z):
        fake = dense(w, "g", zs)
        a, b = (dense(w, "d", dense(w, "f", h).tanh()) for h in (fake, xs.requires_grad_()))
        (slope,) = torch.autograd.grad(b.sum(), xs, create_graph=True)
        penalty = ((slope.square().sum(1) - 1) ** 2).mean()
        losses = [
            functional.softplus(-a).mean() + 0.3 * functional.mse_loss(fake, xs),
            functional.softplus(a).mean() + ((b - 1) ** 2).mean() + 2 * penalty,
        ]
        totals.append(sum(losses).item() * len(xs) / 40)
        for loss, group, solver in zip(losses, groups, theirs, strict=True):
            solver.zero_grad()
            loss.backward(inputs=group, retain_graph=True)
        for solver in theirs:
            solver.step()
    figures = trainer.run()["epochs"][-1]["train"]
    assert_same_weights(trainer.weights(), w)
    assert_close(figures["loss"], sum(totals[3:]), 1e-10)
    assert {"near", "Penalty", "BinaryCrossEntropy1"} < set(figures)
    assert_close(trainer.model().predict(z), dense(w, "g", torch.tensor(z)).detach(), 1e-10)
    assert "shared" in trainer.summary() and "33 weights, 16 frozen" in trainer.summary()


def test_a_loss_among_the_layers_gives_adversarial_inputs():
    class Nudge(u.Layer):
        def forward(self, x, training):
            return x[0] + ops.stop_gradient(ops.where(x[1] > 0, 0.5, -0.5))

    head, clean = u.Dense(3), u.CrossEntropy(name="clean").on("logits")
    attack = [u.Gradient().on("clean", "x"), Nudge().on("x", ...), head.on(to="attacked")]
    layers = [head.on(to="logits"), clean, attack]
    loss = [clean, u.CrossEntropy(name="robust").on("attacked")]
    trainer = simple(layers=layers, loss=loss, predicts="logits")
    figures = trainer.run(save=False)["test"]
    assert figures["robust"] > 2 * figures["clean"]
    assert np.mean(trainer.model().predict(X[303:]) == NAMES[303:]) == figures["accuracy"]


def test_a_frozen_batch_norm_keeps_its_statistics_and_a_shared_dropout_has_two_masks():
    seen, drop = [], u.Dropout(0.5)
    layers = [u.BatchNorm().freeze(), drop.on(to="a"), drop.on("x", to="b"), u.Dense(3)]
    watch = hook("after_step", lambda now: seen.append((now["a"] == 0) == (now["b"] == 0)))
    watch.reads, watch.modes = ("a", "b"), "train"
    trainer = simple(watch, layers=layers, epochs=1)
    trainer.run(save=False)
    assert (trainer.weights()["BatchNorm/variance"] == 1).all()
    assert 0.47 < np.concatenate(seen).mean() < 0.53


def test_ops_post_process_predictions_and_any_key_can_be_inferred(tmp_path):
    after = [u.Softmax().on(to="p", modes="infer"), u.ArgMax().on(to="number", modes="infer")]
    simple(layers=[u.Dense(5).on(to="hidden"), u.Dense(3), after]).run(out="run")
    plain = simple(layers=[u.Dense(5), u.Dense(3)])
    plain.run(save=False)
    model, expected = u.Model.load("run"), plain.model().probabilities(X)
    assert model.predict(X).tolist() == expected.argmax(1).tolist()
    found = model.infer(X, "p", "hidden")
    assert_close(found["p"], expected, 1e-5)
    assert found["hidden"].shape == (403, 5) and set(model.infer(X[:1])) >= {"number", "output"}
    assert str(model).splitlines()[1].split() == ["Dense1", "Dense", '"x"', "5", "365"]


def test_a_models_gradients_are_by_the_raw_input():
    trainer = simple(layers=[u.Dense(5), u.Tanh(), u.Dense(3)], loader={"dtype": "float64"})
    trainer.run(save=False)
    model, x, nudge = trainer.model(), X[:4].astype(float), RNG.standard_normal((4, 6, 6, 2))
    change = (model.outputs(x + 1e-6 * nudge) - model.outputs(x - 1e-6 * nudge)) / 2e-6
    assert_close((model.gradients(x, "dog") * nudge).sum((1, 2, 3)), change[:, 1], 1e-7)
    predicted = change[range(4), model.outputs(x).argmax(1)]
    assert_close((model.gradients(x) * nudge).sum((1, 2, 3)), predicted, 1e-7)


def test_an_embedding_gets_whole_numbers_and_refuses_others():
    words = RNG.integers(7, size=(200, 3))
    trainer = simple(
        data=Dataset.from_arrays(words, words[:, 0] % 3),
        epochs=20,
        layers=[u.Embedding(7, 4), u.Dense(3)],
    )
    assert trainer.run(save=False)["epochs"][-1]["valid"]["accuracy"] == 1
    with pytest.raises(InputError, match='0 to 6, and "x" has 7 in sample 1'):
        trainer.model().predict([[0, 0, 0], [1, 7, 1]])
    with pytest.raises(InputError, match="0 to 4"):
        simple(
            data=Dataset.from_arrays(words, words[:, 0] % 3), layers=[u.Embedding(5, 4), u.Dense(3)]
        ).prepare()


class Wave(u.NumpyLayer):
    def __init__(self, fault=1):
        super().__init__()
        self.fault = fault

    def build(self, x, rng):
        self.parameters["gain"] = Array(np.ones(x.shape[-1]), x.dtype)

    def numpy_forward(self, x, gain):
        return np.sin(x * gain)

    def numpy_backward(self, gradient, x, gain):
        slope = gradient * np.cos(x * gain)
        return slope * gain, {"gain": (slope * x).sum(0) * self.fault}


class WaveOfOps(u.Layer):
    build = Wave.build

    def forward(self, x, training):
        return ops.sin(x * self.parameters["gain"])


def check_numpy_layer(device):
    trainers = [simple(layers=[u.Dense(5), x, u.Dense(3)], epochs=2) for x in (Wave(), WaveOfOps())]
    for trainer, backend in zip(trainers, (device, NumpyDevice()), strict=True):
        trainer.run(out=trainer.layers[1].name, backend=backend)
    model = u.Model.load("Wave", custom_layers=[Wave], device=device)
    assert_close(model.outputs(X), trainers[1].model().outputs(X), 1e-4)
    assert np.abs(trainers[0].weights()["Wave/gain"] - 1).min() > 1e-3


def test_a_numpy_layer_trains_as_the_same_ops_do():
    check_numpy_layer(NumpyDevice())


def test_a_numpy_layer_on_a_gpu(gpu):
    check_numpy_layer(gpu())


def test_the_gradient_check_passes_right_layers_and_names_a_wrong_gradient():
    x = RNG.standard_normal((3, 4))
    assert u.check_gradient(Wave(), x) < 1e-6
    assert u.check_gradient(u.Concat(), x, x) < 1e-6
    assert u.check_gradient(u.Embedding(4, 2), [[0, 3], [3, 1]]) < 1e-6
    with pytest.raises(MokoshError, match='of Wave by "gain" is wrong'):
        u.check_gradient(Wave(fault=1.001), x)
    with pytest.raises(MokoshError, match="is wrong"):
        u.check_gradient(Wave(fault=np.nan), x)


def test_a_pytorch_module_trains_as_the_same_layers_do():
    module = nn.Sequential(nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU())
    own = [u.Conv2d(3, 3, bias=False), u.BatchNorm(), u.ReLU()]
    wrapped = u.TorchModule(module)
    trainers = [
        simple(layers=[part, u.Dense(3)], loader={"dtype": "float64"}) for part in (wrapped, own)
    ]
    for trainer in trainers:
        trainer.prepare(out=trainer.layers[0].name, backend=GuardedDevice())
    own[0].parameters["weights"].mem = module[0].weight.detach().permute(2, 3, 1, 0)
    for trainer in trainers:
        trainer.run()
    model = u.Model.load("TorchModule", custom_layers=[u.TorchModule(module)])
    assert_close(model.outputs(X), trainers[1].model().outputs(X), 1e-9)
    assert_close(wrapped.trained()[1].running_var, own[1].buffers["variance"].mem, 1e-9)
    assert (module[1].running_var == 1).all()
    with pytest.raises(InputError, match=r"custom_layers=\[TorchModule\(module\)\]"):
        u.Model.load("TorchModule")


def test_dropout_in_a_pytorch_module_repeats():
    def run():
        return digest(simple(layers=[u.TorchModule(nn.Dropout(0.5)), u.Dense(3)], epochs=1))

    assert run() == run() != digest(simple(epochs=1))


def test_arrays_share_memory_through_dlpack():
    array, tensor = Array([1.0, 2.0]), torch.arange(6.0).reshape(2, 3)
    torch.from_dlpack(array)[0] = 5
    Array.from_dlpack(tensor).mem[0, 0] = 7
    assert np.from_dlpack(array).tolist() == np.asarray(array).tolist() == [5, 2]
    assert Array.from_dlpack(tensor.T).mem.tolist() == [[7, 3], [1, 4], [2, 5]]
    with pytest.raises(InputError, match="no gradient attached"):
        Array.from_dlpack(tensor.requires_grad_())


@pytest.mark.parametrize("written", [0, 1])
@pytest.mark.parametrize("owner", [np.zeros, Array.zeros])
def test_a_step_cannot_write_through_one_array_what_it_has_as_another(owner, written):
    whole = owner(8, "f4")
    first, second, alias = (Array.from_dlpack(x) for x in (whole[:4], whole[4:], whole[4:]))
    with Graph() as graph:
        first += second + alias + 1
    Plan(graph, NumpyDevice()).run()
    assert whole.tolist() == [1] * 4 + [0] * 4
    pair = [whole[4:] if isinstance(whole, Array) else second, alias]
    with Graph() as graph:
        pair[written] += 1
        total = pair[0] + pair[1]
    with pytest.raises(WorkflowError, match="same memory"):
        Plan(graph, NumpyDevice(), keep=[total])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"layers": lambda: [u.Dense(3).on(to="skip"), u.Add().on(..., "skp")]},
            'Add wants "skp".*"skip"',
        ),
        (
            {"layers": lambda: [u.Dense(3).on(to="a", modes="train"), u.ReLU().on("a")]},
            'ReLU wants "a".*"valid"',
        ),
        (
            {"layers": lambda: [u.Dense(3), u.ReLU().on("a", modes="infer")]},
            'ReLU wants "a".*"infer"',
        ),
        (
            {"layers": lambda: [u.Dense(3), u.Dense(2).on(modes="infer")]},
            'cannot run in "infer" alone',
        ),
        ({"layers": lambda: [u.Dense(3), u.Add()]}, "needs two inputs"),
        ({"layers": lambda: [u.Dense(3).on("x", "x")]}, "takes one input, not 2"),
        ({"layers": lambda: [u.Dense(2), u.Dense(3).on("x")]}, "no gradient reaches Dense1"),
        ({"layers": lambda: [u.Reshape((5, -1))]}, r"shape \(6, 6, 2\) the shape \(5, -1\)"),
        ({"layers": lambda: [u.Conv2d(3, 1, groups=2)]}, "2 channels and 3 filters into 2 groups"),
        ({"layers": lambda: [u.Dense(3).on(modes="tran")]}, 'Did you mean "train"'),
        ({"loss": lambda: u.MSE().on("output", "mask")}, 'MSE wants "mask"'),
        ({"loss": lambda: u.MSE().on("logits")}, 'MSE wants "logits"'),
        ({"solver": lambda: u.SGD().trains([u.Dense(1)])}, "not among the layers"),
        ({"predicts": lambda: "code"}, 'the model wants "code"'),
    ],
)
def test_mistakes_are_named_before_training(options, message):
    with pytest.raises(InputError, match=message):
        simple(**{key: make() for key, make in options.items()}).prepare()
