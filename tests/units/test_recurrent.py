"""RNN, LSTM, GRU and users' cells."""

import numpy as np
import pytest
from trainers import Crash, Keyed, digest, hook, simple

from mokosh import kernels as ops
from mokosh import units as u
from mokosh.engine import Array, Graph, InputError, MokoshError, NumpyDevice, Plan, gradients
from mokosh.loaders import FullBatchLoader
from mokosh.units.layers.cache import Cache
from mokosh.units.layers.sequences.cells import PYTORCH_NAMES

torch = pytest.importorskip("torch", reason="needs `pip install '.[peers]'`")
files = pytest.importorskip("safetensors.torch")
RNG = np.random.default_rng(0)
X = RNG.standard_normal((24, 6, 3)).astype(np.float32)
LABELS = X[:, -2:].sum(1).argmax(1)
LENGTHS = np.array([6, 2, 4, 1, 5])


class Leaky(u.Cell):
    """It has an inner layer, a weight of its own, a sum along the row, and two parts of state."""

    def __init__(self, width):
        super().__init__(width)
        self.mix, self.norm = u.Dense(width), u.LayerNorm()

    def state_widths(self):
        return self.width, 1

    def build(self, x, rng):
        self.parameters["leak"] = Array(rng.uniform(-1, 1, self.width), x.dtype)

    def step(self, x, state, training):
        h, level = state
        new = np.tanh(self.norm(self.mix(np.concatenate([x, h, level], axis=1))))
        h = h + ops.sigmoid(self.parameters["leak"]) * (new - h)
        return h, 0.5 * level + h.mean(axis=1, keepdims=True)


def twins(kind, width=5, layers=1, output="sequence", dtype=torch.float32, **options):
    torch.manual_seed(0)
    theirs = {"nonlinearity" if key == "activation" else key: x for key, x in options.items()}
    module = getattr(torch.nn, kind)(3, width, layers, batch_first=True, dtype=dtype, **theirs)
    files.save_file({f"rnn.{k}": x.clone() for k, x in module.state_dict().items()}, "rnn.st")
    ours = getattr(u, kind)(width, layers, output=output, **options)
    u.load_weights([ours], "rnn.st")
    return ours, module


def in_torch(module, x, lengths, first, output):
    rnn, steps = torch.nn.utils.rnn, x
    if lengths is not None:
        steps = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    first = [part.swapaxes(0, 1) for part in first]
    y, state = module(steps, (tuple(first) if first[1:] else first[0]) if first else None)
    if lengths is not None:
        y = rnn.pad_packed_sequence(y, batch_first=True, total_length=x.shape[1])[0]
    parts = state if isinstance(state, tuple) else [state]
    last = torch.cat([*parts[0][-1 - module.bidirectional :]], 1)
    return {"sequence": y, "last": last, "state": torch.cat([*torch.cat(parts)], 1)}[output]


def computed(function, device=None):
    with Graph() as graph:
        results = function()
    Plan(graph, device or NumpyDevice(threads=1), keep=results).run()
    return [np.array(x) for x in results]


def assert_as_pytorch(kind, options, real=None, starts=False, device=None, x=X[:5], live=None):
    ours, module = twins(kind, **options)
    x = x.astype(next(module.parameters()).detach().numpy().dtype)
    shape = (len(x), module.num_layers * (1 + module.bidirectional), module.hidden_size)
    first = [RNG.standard_normal(shape).astype(x.dtype) for _ in range(starts + (kind == "LSTM"))]
    floats = [x, *first] if starts else [x]
    tensors = [torch.tensor(y[:live], requires_grad=True) for y in floats]
    lengths = np.resize(LENGTHS, len(x))
    packed = lengths[:live] if real else None
    wanted = in_torch(module, tensors[0], packed, tensors[1:], options.get("output", "sequence"))
    wanted.sin().sum().backward()
    arrays, mask = [Array(y) for y in floats], np.arange(x.shape[1]) < lengths[:, None]
    more = {None: [], "mask": [Array(mask)], "lengths": [Array(lengths)]}[real]
    if real:
        arrays[0].map_write()[~mask] = np.nan
    rows = live and Array(live, np.int32)
    for array in (*arrays, *more):
        array.rows = rows

    def run():
        y = ours(*arrays, *more)
        return [y.copy(), *gradients(np.sin(y).sum(), [*arrays, *ours.parameters.values()])]

    y, *found = computed(run, device)
    tolerance = 3e-5 * len(x) if x.dtype == np.float32 else 1e-11
    np.testing.assert_allclose(y[:live], wanted.detach(), atol=tolerance / len(x))
    for gradient, tensor in zip(found, tensors, strict=False):
        np.testing.assert_allclose(gradient[:live], tensor.grad, atol=tolerance)
    by_key = dict(zip(ours.parameters, found[len(arrays) :], strict=True))
    assert len(by_key) == len([*module.parameters()])
    for name, weight in module.named_parameters():
        part, _, place = name.partition("_l")
        cell = int(place[0]) * (1 + module.bidirectional) + place.endswith("reverse")
        gradient = by_key[f"cells.{cell}.{PYTORCH_NAMES[part]}"]
        np.testing.assert_allclose(gradient.T, weight.grad, atol=tolerance, err_msg=name)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("kind", "options", "real", "starts"),
    [
        ("LSTM", {"layers": 2, "bidirectional": True}, "mask", True),
        ("LSTM", {}, None, False),
        ("LSTM", {"layers": 2, "output": "state", "dtype": torch.float64}, "lengths", True),
        ("GRU", {"bidirectional": True, "output": "last"}, "lengths", False),
        ("GRU", {"layers": 2, "bias": False, "width": 16}, None, True),
        ("GRU", {"layers": 2, "bidirectional": True, "output": "state"}, "mask", True),
        ("RNN", {"layers": 2, "output": "last"}, None, False),
        ("RNN", {"activation": "relu", "bidirectional": True}, "mask", True),
        ("LSTM", {"bidirectional": True, "output": "last", "width": 1}, "mask", False),
    ],
)
def test_values_and_gradients_are_pytorchs(kind, options, real, starts):
    assert_as_pytorch(kind, options, real, starts)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("kind", "batch", "threads", "isa"),
    [
        ("GRU", 23, 3, None),
        ("LSTM", 24, 2, "avx512"),
        ("LSTM", 13, 2, "neon"),
        ("RNN", 24, 4, None),
    ],
)
def test_a_padded_batch_on_several_threads(kind, batch, threads, isa):
    device, options = NumpyDevice(threads=threads, isa=isa), {"width": 44}
    assert_as_pytorch(kind, options, "mask", True, device, X[:batch], live=batch - 2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_on_a_gpu(kind, gpu):
    assert_as_pytorch(kind, {"bidirectional": True}, "mask", True, gpu(), live=4)


def test_cells_are_pytorchs_and_can_be_called():
    module, cell = torch.nn.LSTMCell(3, 4), u.LSTMCell(4)
    files.save_file({f"cell.{k}": x for k, x in module.state_dict().items()}, "cell.st")
    u.load_weights([cell], "cell.st")
    ours = cell(X[:, 1], cell(X[:, 0]))
    theirs = module(torch.tensor(X[:, 1]), module(torch.tensor(X[:, 0])))
    for mine, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine, wanted.detach(), atol=1e-6)


def test_a_users_cell_is_its_steps_written_out():
    layer, x = u.Recurrent(cell := Leaky(20)), Array(X)

    def with_gradients(y):
        return [y.copy(), *gradients(np.sin(y).sum(), [x, *layer.parameters.values()])]

    found = computed(lambda: with_gradients(layer(x)), NumpyDevice(threads=2))
    with Graph(eager=True):
        states = [None]
        for step in range(X.shape[1]):
            states.append(cell(x[:, step], states[-1]))
        wanted = with_gradients(np.stack([h for h, _ in states[1:]], axis=1))
    assert len(found) == 7
    for mine, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(mine, theirs, atol=2e-4)


@pytest.mark.parametrize("make", [lambda: u.LSTM(8, 2), lambda: u.Recurrent(Leaky(8))])
def test_ten_times_the_length_records_the_same_ops(make):
    def count(steps):
        layer = make()
        with Graph() as graph:
            y = layer(Array.zeros((4, steps, 3)))
            gradients(y.sum(), [*layer.parameters.values()])
        return [1 + len(getattr(op, "body", ())) for op in graph.ops]

    assert count(20) == count(200)


def test_dropout_comes_between_layers_in_training_alone():
    layer, plain = twins("GRU", layers=2, dropout=0.5)[0], twins("GRU", layers=2)[0]
    first, second = np.array(layer(X)), np.array(layer(X))
    assert first.all() and abs(first - second).max() > 0.01
    np.testing.assert_array_equal(layer(X, training=False), plain(X))


def test_with_a_cache_it_goes_on_from_the_steps_before():
    layer, cache, start = u.LSTM(4, 2), Cache(6), X[:, 0, :2].repeat(4, axis=1)
    wanted, parts = np.array(layer(X, start)), []
    for steps in (slice(0, 4), slice(4, 5), slice(5, 6)):
        with cache.in_use():
            parts.append(np.array(layer(X[:, steps], start)))
        cache.position.mem = steps.stop
    np.testing.assert_allclose(np.concatenate(parts, axis=1), wanted, atol=1e-6)


def test_called_in_ones_own_loop_it_carries_its_state_until_that_is_reset():
    network = u.Sequential([layer := u.GRU(4, stateful=True)])
    wanted = np.array(network(X))
    layer.reset_state()
    early = np.array(network(X[:, :2]))
    np.testing.assert_allclose(network(X, training=False), wanted, atol=1e-6)
    late = network(X[:, 2:])
    np.testing.assert_allclose(np.concatenate([early, late], axis=1), wanted, atol=1e-6)
    assert all(np.isfinite(x).all() for x in gradients(late.sum(), [*layer.parameters.values()]))


def encoder_and_decoder():
    encoder = u.LSTM(4, 2, output="state").on("steps", "mask", to="state")
    return [encoder, u.LSTM(4, 2).on("steps", "state"), u.RNN(3, output="last")]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "make",
    [
        lambda: [u.GRU(5, 2, bidirectional=True, dropout=0.1, output="last").on(..., "lengths")],
        lambda: [u.Recurrent(Leaky(4), bidirectional=True).on(..., "mask")],
        encoder_and_decoder,
    ],
)
def test_a_model_of_token_ids_with_a_mask_is_saved_and_exported(make):
    import onnx  # here, so that benchmarks/gpu.py can run this file's GPU tests without them
    import onnxruntime

    lengths = np.resize(LENGTHS, 24)
    given = {"x": RNG.integers(0, 9, (24, 6)), "mask": np.arange(6) < lengths[:, None]}
    given["lengths"] = lengths
    layers = [u.Embedding(9, 3).on(to="steps"), *make(), u.Dense(3)]
    trainer = simple(data=Keyed(y=LABELS, **given), layers=layers, epochs=1)
    trainer.run(save=False)
    trainer.model().save("model.safetensors")
    model = u.Model.load("model.safetensors", custom_layers=[Leaky])
    model.export_onnx("model.onnx")
    onnx.checker.check_model("model.onnx", full_check=True)
    session, types = onnxruntime.InferenceSession("model.onnx"), model.description.dtypes
    for count in (1, 7):
        feed = {key: given[key][:count].astype(dtype) for key, dtype in types.items()}
        wanted = trainer.model().outputs(feed)
        np.testing.assert_array_equal(model.outputs(feed), wanted)
        np.testing.assert_allclose(session.run(["outputs"], feed)[0], wanted, atol=1e-5)


class Streams(Keyed):
    """Four rows, which go on through four batches of training and two of validation."""

    def splits(self):
        return {"train": np.arange(16), "valid": np.arange(16, 24)}


FIRST = np.arange(24) == 9


def stateful(*monitors, rate=0.01, shuffle=False, first=FIRST):
    data = Streams(x=X, y=LABELS, **{} if first is None else {"first": first})
    inner = u.Sequential([u.LSTM(5, 2, stateful=True, dropout=0.2 * bool(rate))])
    loader = FullBatchLoader(data, 4, shuffle=shuffle, normalizer="none")
    layers = [inner.on(to="steps"), u.Dense(3)]
    return u.Trainer(loader, layers, solver=u.SGD(rate), epochs=2, monitors=monitors)


@pytest.mark.parametrize("eager", [False, True])
def test_in_a_trainer_each_row_goes_on_until_a_pass_or_the_loader_says_otherwise(eager):
    seen = []
    note = hook("after_step", lambda now: seen.append(np.array(now["steps"])), reads=["steps"])
    (trainer := stateful(note, rate=0)).run(save=False, eager=eager)
    model = trainer.model()
    twin = model.predictor.network.steps[0][0].layers[0]

    def continued(*samples):
        twin.reset_state()
        return np.array(twin(np.concatenate(X[[*samples]])[None]))[0].reshape(-1, 6, 5)

    steps = np.concatenate(seen)
    np.testing.assert_array_equal(steps[:24], steps[24:])
    for samples in ([0, 4, 8, 12], [1, 5], [9, 13], [18, 22]):
        np.testing.assert_allclose(steps[samples], continued(*samples), atol=1e-6)
    for _ in range(2):
        alone = model.infer({"x": X[4:5]}, "steps")["steps"]
        np.testing.assert_allclose(alone, continued(4), atol=1e-6)
    assert not any("state" in key for key in trainer.best_model_state())


def test_killed_and_resumed_a_stateful_lstm_ends_with_the_same_bits():
    def crash(now):
        if now.step == 6 and dies:
            raise Crash

    dies, options = False, {"out": "run", "snapshot_seconds": 1e-9}
    wanted = digest(stateful(hook("before_step", crash)))
    dies = True
    with pytest.raises(Crash):
        stateful(hook("before_step", crash)).run(**options)
    dies, steps = False, []
    trainer = stateful(hook("before_step", lambda now: steps.append(now.step)))
    assert trainer.run(resume=True, **options)["weights_sha256"] == wanted
    assert steps[0] in (5, 6)  # in mid-pass


def test_a_stateful_layer_on_batches_in_no_known_order_is_refused_or_said(caplog):
    with pytest.raises(InputError, match=r"LSTM1? is stateful, and the batches are shuffled"):
        stateful(shuffle=True, first=None).run(save=False)
    stateful(first=None).run(save=False)
    assert caplog.text.count("sample i + 4 is taken to continue sample i") == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: u.LSTM(4)(X[:, 0]), "Put an Embedding before it"),
        (lambda: u.LSTM(4, output="final"), "has no output 'final'"),
        (lambda: u.GRU(4, bidirectional=True, stateful=True), "stateful and bidirectional"),
        (lambda: u.RNN(4, activation="gelu"), "has no activation"),
        (lambda: u.Recurrent(u.Dense(3)), "takes a Cell"),
        (lambda: u.LSTM(4)(X, X[:, :, 0]), "has 4 numbers for each sample, or 8"),
        (lambda: u.GRU(4)(X, X[:, :5, 0] > 0), r"takes one mask, \(batch, 6\)"),
        (lambda: u.GRU(4)(X, np.full(24, 7)), "takes lengths of 0 to 6"),
        (lambda: u.LSTMCell(4)(X[:, 0], np.zeros((24, 4))), "is given a state of shapes"),
        (lambda: simple(layers=[u.Reshape((-1,)), u.GRUCell(3)]).run(), "give it to Recurrent"),
        (lambda: (twins("GRU"), u.load_weights([x := u.GRU(5, 2)], "rnn.st"), x(X)), "layers=1"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(MokoshError, match=message):
        call()
