"""The module behind a layer: its weights, and its programs."""

from __future__ import annotations

import functools
import hashlib
import json
import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from mokosh.engine import InputError
from mokosh.engine.cache import cache_key, recall, remember
from mokosh.engine.graph.array import Host, Shape
from mokosh.kernels.ir.onnx import NoOnnxForm, is_exporting

from ...windows import filter_order
from ..program import Program, Size, found_in
from .copying import copy_of, weights_of
from .exporting import call_of, export, plain_ways
from .lines import Refusal
from .probing import Probe, call_on

SHELF = "pytorch-v1"
EXAMPLE, SECOND_EXAMPLE = 4, 6  # samples; with one, PyTorch would take the axis for no batch's

_CONVOLUTIONS = tuple(getattr(nn, f"{x}{n}d") for x in ("Conv", "ConvTranspose") for n in (1, 2, 3))

log = logging.getLogger("mokosh")


class Given(NamedTuple):
    """What a module is called with: the structure of (args, kwargs), and each array's form."""

    structure: Any
    shapes: Sequence[Shape]
    dtypes: Sequence[str]

    @property
    def batched(self) -> list[bool]:
        return [shape[:1] == self.shapes[0][:1] for shape in self.shapes]

    def with_samples(self, count: int) -> Given:
        pairs = zip(self.shapes, self.batched, strict=True)
        return self._replace(shapes=[(count, *x[1:]) if own else x for x, own in pairs])

    def tensors(self) -> list[Any]:
        """Their values suit most uses: as probabilities, as ids, as lengths and as masks."""
        rng, tensors = torch.Generator().manual_seed(0), []
        for shape, dtype in zip(self.shapes, self.dtypes, strict=True):
            ones = torch.ones(shape, dtype=getattr(torch, dtype))
            tensors.append(ones.uniform_(0.1, 0.9, generator=rng) if "float" in dtype else ones)
        return tensors


class Weight(NamedTuple):
    """A parameter or a buffer.

    Attributes:
        order: Its axes, in the order in which our kernels want them to lie.
        holder: The class of the module that has it.
    """

    values: Host
    order: Sequence[int]
    trained: bool
    holder: type


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Source:
    """A copy of the module as it was given. A layer and all its twins share one."""

    def __init__(self, module: Any) -> None:
        module = getattr(module, "_orig_mod", module)  # of what torch.compile gives
        self.name = getattr(module, "__name__", type(module).__name__).strip("<>")
        module = module if isinstance(module, nn.Module) else _Function(module)
        _require_plain(module)
        self._originals = weakref.WeakValueDictionary({id(x): x for x in module.parameters()})
        self._module = copy_of(module).cpu()
        self._programs: dict[str, Program | InputError] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy captures its programs anew, and knows nothing of the user's own module."""
        return vars(self) | {"_originals": {}, "_programs": {}}

    @property
    def training(self) -> bool:
        """The mode that the module was in."""
        return bool(self._module.training)

    @property
    def has_weights(self) -> bool:
        return bool([*self._module.parameters(), *self._module.buffers()])

    @property
    def has_parameters(self) -> bool:
        """Whether it has any to train."""
        return any(x.requires_grad for x in self._module.parameters())

    def make_weights(self, given: Given, dtype: str) -> dict[str, Weight]:
        """By their keys in the module. One that is tied comes once."""
        module = self._module
        if any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
            self._make_lazy_weights(given, dtype)
        holders = {id(x): part for part in module.modules() for x in _own_tensors(part)}
        holders |= {id(x.weight): x for x in module.modules() if type(x) is nn.Embedding}
        found = {}
        for key, tensor in weights_of(module).items():
            if tensor.is_complex():
                raise Refusal(f'"{key}" of the module is complex, which cannot be translated.')
            values, holder = tensor.detach().to_dense(), holders[id(tensor)]
            values = values.to(getattr(torch, dtype)) if values.is_floating_point() else values
            order = _order(holder, key.rpartition(".")[2], tensor.ndim)
            is_trained = isinstance(tensor, nn.Parameter) and tensor.requires_grad
            found[key] = Weight(values.numpy(), order, is_trained, type(holder))
        return found

    def with_weights(self, weights: Mapping[str, Host]) -> Any:
        """A copy of the module with these, in evaluation mode."""
        module = copy_of(self._module)
        for key, tensor in (*module.named_parameters(), *module.named_buffers()):
            if key in weights:
                values = torch.from_numpy(np.array(weights[key], order="C"))
                tensor.data = values.to_sparse(layout=tensor.layout) if tensor.is_sparse else values
        floats = [x.dtype for x in module.parameters() if x.is_floating_point()]
        return (_converted(module, floats[0]) if floats else module).eval()

    def program(self, given: Given, dtype: str, *, training: bool) -> Program:
        """One for any number of samples if there is one, and else one for this number."""
        samples = given.shapes[0][0]
        try:
            usual = self._program(given.with_samples(EXAMPLE), dtype, training)
            if usual.fits(samples):
                return usual
        except Refusal:
            raise
        except InputError as error:
            log.debug("the module cannot be exported for any batch: %s", error)
        if is_exporting() and samples > 1:
            raise NoOnnxForm("a module whose work depends on the batch's size")
        return self._program(given, dtype, training)

    def runs(self, given: Given, dtype: str) -> bool:
        """Whether PyTorch itself can call the module on such inputs."""
        module = _converted(copy_of(self._module), getattr(torch, dtype)).eval()
        try:
            with plain_ways(getattr(torch, dtype)):
                call_on(call_of(module, given.structure), given.tensors())
        except InputError:
            return False
        return True

    def _program(self, given: Given, dtype: str, training: bool) -> Program:
        key = json.dumps([given, dtype, training])
        if key not in self._programs:
            try:
                with plain_ways(getattr(torch, dtype)):
                    self._programs[key] = self._captured(given, dtype, training, key)
            except InputError as error:
                self._programs[key] = error
        if isinstance(found := self._programs[key], InputError):
            kind = Refusal if isinstance(found, Refusal) else InputError
            raise _again(kind, str(found)) from found.__cause__
        return found

    def _captured(self, given: Given, dtype: str, training: bool, key: str) -> Program:
        module = _converted(copy_of(self._module), getattr(torch, dtype))
        if training != module.training:  # in its own mode, each submodule stays as it is
            module.train(training)
        probe = Probe(module, call_of(module, given.structure))
        with suppress(InputError):  # it may be for one number of samples
            probe.run(given.with_samples(SECOND_EXAMPLE).tensors())
        probe.run_until_settled(given.tensors())
        self._check_strangers(probe.strangers)
        fingerprint = probe.fingerprint()
        place = fingerprint and cache_key(fingerprint, key, torch.__version__, _own_version())
        if place and (stored := recall(SHELF, place)):
            return Program.from_bytes(stored)
        from .converting import convert  # PyTorch's decompositions take long to import

        mode = "training" if training else "evaluation"
        log.info("exporting %s for %s, which later runs will find ready", self.name, mode)
        batched = [own and given.shapes[0][0] > 1 for own in given.batched]
        exported = export(
            module, given.structure, given.tensors(), batched, probe.checks, probe.code
        )
        program = convert(exported, _keys_by_name(module, self._module), batched)
        if place and _follows_from_probes(program):
            remember(SHELF, place, program.to_bytes())
        return program

    def _check_strangers(self, tensors: Sequence[Any]) -> None:
        if any(self._originals.get(id(x)) is x for x in tensors):
            raise Refusal(
                "the module reaches its own parameters through a global or a closure, so they "
                "could not be trained. Reach them through `self`."
            )
        if any(isinstance(x, nn.Parameter) and x.requires_grad for x in tensors):
            _warn_of_strangers(self.name)

    def _make_lazy_weights(self, given: Given, dtype: str) -> None:
        module = _converted(self._module, getattr(torch, dtype))
        modes = [(part, part.training) for part in module.modules()]
        with plain_ways(getattr(torch, dtype)), torch.no_grad():
            call_on(call_of(module.eval(), given.structure), given.tensors())
        for part, mode in modes:
            part.training = mode


def _again(kind: type[InputError], text: str) -> InputError:
    """A new error, since the layer that it passes through adds its name to it."""
    error = kind("")
    error.args = (text,)
    return error


def _require_plain(module: Any) -> None:
    for path, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            raise Refusal("torch.export takes no TorchScript. Give the module as it was before.")
        if part._backward_hooks or part._backward_pre_hooks:
            raise Refusal(
                f"{path or 'the module'} has a backward hook, which cannot be translated."
            )
    for key, tensor in module.named_parameters():
        if tensor.is_meta:
            raise InputError(f'"{key}" has no values, as it is on the device "meta". Load them.')
        if not nn.parameter.is_lazy(tensor) and tensor._backward_hooks:
            raise Refusal(f'"{key}" has a gradient hook, which cannot be translated.')


def _own_tensors(module: Any) -> list[Any]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _order(holder: Any, name: str, rank: int) -> Sequence[int]:
    if isinstance(holder, _CONVOLUTIONS) and name == "weight":
        return filter_order(rank)
    multiplies = nn.Linear | nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention
    return (1, 0) if isinstance(holder, multiplies) and rank == 2 else range(rank)


def _converted(module: Any, dtype: Any) -> Any:
    """With floats of `dtype`, also in plain attributes, which `to` passes over."""
    for part in module.to(dtype).modules():
        for name, value in vars(part).items():
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                vars(part)[name] = value.to(dtype)
    return module


def _keys_by_name(module: Any, given: Any) -> dict[str, str]:
    """A tied weight has several names in the export, and one key. A buffer that the first call
    has made, or made anew in another shape, has none: it is a constant."""
    shapes = {key: x.shape for key, x in weights_of(given).items()}
    named = (*module.named_parameters(), *module.named_buffers())
    keys = {id(x): key for key, x in named if shapes.get(key) == x.shape}
    every = (*module.named_parameters("", True, False), *module.named_buffers("", True, False))
    return {f"module.{name}": keys[id(x)] for name, x in every if id(x) in keys}


def _follows_from_probes(program: Program) -> bool:
    """They run no backward pass, and two batches show only how plain arithmetic goes on."""
    names = set[str]().union(*(x.names() for x in found_in(list(program.steps), Size)))
    has_backward = any(step.op == "attach" for step in program.steps)
    has_branch = any(condition.line for condition in program.conditions)
    return not (
        has_backward or has_branch or names & {"Min", "Max", "FloorDiv", "Mod", "PythonMod"}
    )


@functools.cache
def _own_version() -> str:
    """What a step means is settled by the files of this package."""
    files = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@functools.cache
def _warn_of_strangers(name: str) -> None:
    log.warning(
        "%s uses parameters that are not among its parameters(), so they are not trained. Hold "
        "their layers as attributes of a Module, or in an nn.ModuleList.",
        name,
    )
