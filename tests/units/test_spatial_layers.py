"""Networks of series, images and volumes, from PyTorch's weights to an exported model."""

import numpy as np
import pytest
from support import assert_close

from mokosh import units as u
from mokosh.loaders import Dataset, FullBatchLoader

torch = pytest.importorskip("torch", reason="needs `pip install '.[peers]'`")
nn, files = torch.nn, pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


class ChannelsLast(nn.Module):
    def forward(self, x):
        return x.movedim(1, -1)


class LastOutput(nn.Module):
    def forward(self, outputs):
        return outputs[0][:, -1]


def series():
    ours = [u.Conv1d(6, 3, padding="causal", dilation=2), u.GroupNorm(3), u.PReLU("channels")]
    ours += [u.MaxPool(2), u.ConvTranspose1d(4, 3, 2, 1, 1), u.BatchNorm(), u.Dense(3)]
    theirs = [nn.ZeroPad1d((4, 0)), nn.Conv1d(2, 6, 3, dilation=2), nn.GroupNorm(3, 6), nn.PReLU(6)]
    theirs += [nn.MaxPool1d(2), nn.ConvTranspose1d(6, 4, 3, 2, 1, 1), nn.BatchNorm1d(4)]
    return (9, 2), ours, [*theirs, nn.Flatten(), nn.Linear(32, 3)]


def recurrent():
    ours = [u.Conv1d(4, 2, padding="same", bias=False), u.InstanceNorm(affine=True), u.ELU()]
    ours += [u.AvgPool(3, 2, 1), u.RMSNorm(), u.GRU(5, output="last"), u.Dense(3)]
    theirs = [nn.Conv1d(2, 4, 2, padding="same", bias=False), nn.InstanceNorm1d(4, affine=True)]
    theirs += [nn.ELU(), nn.AvgPool1d(3, 2, 1), ChannelsLast(), nn.RMSNorm(4)]
    return (9, 2), ours, [*theirs, nn.GRU(4, 5, batch_first=True), LastOutput(), nn.Linear(5, 3)]


def images():
    ours = [u.Conv2d(4, (2, 3), padding="same", dilation=(1, 2)), u.InstanceNorm(), u.Hardswish()]
    ours += [u.Conv2d(6, 3, 2, ((0, 1), (2, 0)), groups=2), u.LocalResponseNorm(2, 0.5)]
    ours += [u.ConvTranspose2d(2, 2, dilation=2, groups=2), u.Softplus(), u.Dense(3)]
    theirs = [nn.Conv2d(2, 4, (2, 3), padding="same", dilation=(1, 2)), nn.InstanceNorm2d(4)]
    theirs += [nn.Hardswish(), nn.ZeroPad2d((2, 0, 0, 1)), nn.Conv2d(4, 6, 3, 2, groups=2)]
    theirs += [nn.LocalResponseNorm(2, 0.5), nn.ConvTranspose2d(6, 2, 2, dilation=2, groups=2)]
    return (6, 5, 2), ours, [*theirs, nn.Softplus(), nn.Flatten(), nn.Linear(50, 3)]


def volumes():
    ours = [u.Conv3d(4, (1, 2, 3), padding=(0, 1, 1)), u.BatchNorm(), u.SiLU(), u.AvgPool(2)]
    ours += [u.ConvTranspose3d(2, 2), u.GroupNorm(1), u.Upsample(2, "trilinear"), u.MaxPool(3)]
    theirs = [nn.Conv3d(2, 4, (1, 2, 3), padding=(0, 1, 1)), nn.BatchNorm3d(4), nn.SiLU()]
    theirs += [nn.AvgPool3d(2), nn.ConvTranspose3d(4, 2, 2), nn.GroupNorm(1, 2)]
    theirs += [nn.Upsample(scale_factor=2, mode="trilinear"), nn.MaxPool3d(3), nn.Flatten()]
    return (4, 3, 5, 2), [*ours, u.Dense(3)], [*theirs, nn.Linear(16, 3)]


def check_training(network, dtype, tolerance, **options):
    """Two steps, of which the second is short, and then the model's file and its ONNX."""
    shape, layers, modules = network()
    module, rng = nn.Sequential(*modules).to(getattr(torch, dtype)), np.random.default_rng(0)
    for parameter in module.parameters():
        parameter.data = torch.tensor(rng.normal(0.1, 0.4, parameter.shape).astype(dtype))
    files.save_file(module.state_dict(), "weights.safetensors")
    u.load_weights(layers, "weights.safetensors")
    x, y = rng.standard_normal((8, *shape)).astype(dtype), np.arange(8) % 3
    loader = FullBatchLoader(
        Dataset.from_arrays(x, y), 5, shuffle=False, normalizer="none", dtype=dtype
    )
    u.Trainer(loader, layers, solver=u.SGD(0.05), epochs=1).run(out="run", **options)

    inputs, solver = torch.tensor(x).movedim(-1, 1), torch.optim.SGD(module.parameters(), 0.05)
    for rows in (slice(0, 5), slice(5, 8)):
        solver.zero_grad()
        nn.functional.cross_entropy(module(inputs[rows]), torch.tensor(y[rows])).backward()
        solver.step()
    model, expected = u.Model.load("run"), module.eval()(inputs).detach().numpy()
    assert_close(model.outputs(x), expected, tolerance)
    import onnxruntime  # last, so that benchmarks/gpu.py checks the above without it

    model.export_onnx("model.onnx")
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(["outputs"], {"x": x.astype("f4")})
    assert_close(exported, expected, 1e-4)


NETWORKS = [series, recurrent, images, volumes]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("network", NETWORKS)
def test_it_trains_as_in_pytorch(network):
    check_training(network, "float64", 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("network", [series, volumes])
def test_it_trains_as_in_pytorch_on_a_gpu(network, gpu):
    check_training(network, "float32", 1e-4, backend=gpu())
