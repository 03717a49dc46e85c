"""Runs a model's network on a device."""

import copy
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from mokosh import kernels as ops
from mokosh.engine import Array, Device, Graph, Plan, gradients, open_device
from mokosh.engine.graph.array import Host
from mokosh.engine.memory.ladder import Ladder
from mokosh.engine.memory.steady import Steady, steady_as
from mokosh.engine.random import generator
from mokosh.engine.runs.files import State
from mokosh.loaders.datasets.labels import numeric

from ..layers import Layer
from ..layers.base import build_layer, call_layer, set_float_type
from .conforming import count_of
from .description import Description
from .network import Caller, Network
from .runner import Runner
from .summary import Row

BATCH_SIZES = (1, 16, 64, 256)  # a plan is compiled for each, when first needed
SHALLOW = 40  # arrays of weights: such a network compiles so quickly that it gets many more sizes
OWN_TAILS = 3  # behind more full batches than this, padding the last costs under a fifth
SMALL_BYTES = 2**21  # a batch may be larger than in training, while no array of it exceeds this
PART_NUMBERS = 2**20  # of the outputs that are worked out at once, unless one batch has more
_UPSTREAM = " by the outputs"  # the key of what `gradients` feeds in; no layer's key ends so


class Predictor:
    """A network with its weights, and its compiled plans. It takes samples that are conformed.

    Args:
        state: Has the weights. If it is "unbuilt", the layers bring their own, and it gets those.
        device: None opens the default one, when it is first needed.
        fallback: Whether to move to the CPU if the device's memory runs out.

    Attributes:
        rows: Each step's layer, sources and output shape, without the batch axis.
        dtypes: The type of each step's output.
        output_shape: Of one sample.
        batch_sizes: Of the plans, ascending.
        part_size: How many samples to take at once, to bound the memory. It is whole batches.
    """

    def __init__(
        self,
        description: Description,
        network: Network,
        state: State,
        device: Device | None,
        fallback: bool,
    ) -> None:
        self.description, self.network = description, network
        self._device, self._fallback = device, fallback
        self._ladder: Ladder | None = None
        self._runners: dict[object, Runner] = {}
        self.rows = self._build(state)
        layers = network.layers.values()
        self._steady = Steady(x for layer in layers for x in layer.weights().values())
        depth = sum(len(layer.weights()) for layer in layers)
        self._choose_sizes(fine=depth <= SHALLOW)
        description.fit_outputs(self.output_shape)

    def at_length(self, length: int) -> Self:
        """One for sequences of another length, with the same layers and device."""
        return self.for_description(self.description.at_length(length))

    def for_description(self, description: Description) -> Self:
        """As `at_length`, for a copy of its description that has other shapes."""
        self._memory_ladder()
        other = copy.copy(self)
        other.description, other._runners = description, {}
        with Graph():
            other.rows = other._rows_of(other.emit(1)[2])
        other._choose_sizes(fine=False)
        other.description.follow_outputs(self.output_shape, other.output_shape)
        return other

    def _choose_sizes(self, fine: bool) -> None:
        description, self.output_shape = self.description, self.rows[self.network.output].shape
        width = math.prod(self.output_shape)
        shapes = [*description.shapes.values(), *(row.shape for row in self.rows)]
        widest = max(map(math.prod, shapes)) * description.dtype.itemsize
        small = [size for size in BATCH_SIZES if size * widest <= SMALL_BYTES]
        most = max([*small, description.batch_size])
        sizes = _fine_sizes(most) if fine else BATCH_SIZES
        self.batch_sizes = [*(size for size in sizes if size < most), most]
        self._own_tails = OWN_TAILS if fine else 0
        self.part_size = most * max(1, PART_NUMBERS // (most * width))

    def outputs(self, samples: Mapping[str, Host], first: int = 0) -> Host:
        """(samples, *output_shape). The plan itself checks that "x" is finite, on all threads.

        Args:
            first: If the samples are a later part of many, how many came before. With parts of
                whole batches, the bits are those of one call for all.
        """
        outputs, *unfit = self._run(samples, None, self._pick_output, first)
        if unfit and np.count_nonzero(unfit[0]):
            x = samples["x"].reshape(-1, *self.description.shapes["x"])
            numeric("the input", x, self.description.dtype, first + np.arange(len(x)))
        return outputs

    def by_key(self, samples: Mapping[str, Host], keys: Sequence[str]) -> dict[str, Host]:
        """The outputs of the layers that write these keys."""
        places = [self.network.keys[key] for key in keys]
        found = self._run(samples, tuple(keys), lambda _, steps: [steps[at] for at in places])
        return dict(zip(keys, found, strict=True))

    def gradients(
        self, samples: Mapping[str, Host], upstream: Host, by: str, first: int = 0
    ) -> Host:
        """The gradient by the input `by`, given (samples, *output_shape) by the outputs."""

        def pick(inputs: Mapping[str, Array], steps: Sequence[Array]) -> list[Array]:
            return gradients(ops.sum(steps[self.network.output] * inputs[_UPSTREAM]), [inputs[by]])

        return self._run({**samples, _UPSTREAM: upstream}, (_UPSTREAM, by), pick, first)[0]

    def warm_up(self) -> float:
        """Keep to a few batch sizes and compile them. Returns the seconds that one sample takes."""
        self._choose_sizes(fine=False)
        self._runners.clear()
        shapes, dtypes = self.description.shapes, self.description.dtypes
        for size in (*self.batch_sizes, 1, 1):
            started = time.perf_counter()
            self.outputs({key: np.zeros((size, *x), dtypes[key]) for key, x in shapes.items()})
        return time.perf_counter() - started

    @property
    def device(self) -> Device:
        """Where it runs now."""
        return self._memory_ladder().device

    def emit(
        self, size: int, build: Callable[[Layer, Any], None] | None = None
    ) -> tuple[dict[str, Array], Array, list[Array]]:
        """Record a batch of `size`. Returns its raw inputs, random keys and each step's output."""
        inputs = {
            key: Array.zeros((size, *shape), self.description.dtypes[key], name=key)
            for key, shape in self.description.shapes.items()
        }
        keys = Array.zeros(size, np.uint32)
        return inputs, keys, self.apply(inputs, keys, build)

    def call(self, inputs: Mapping[str, Array], training: bool) -> Array:
        """Emit the network on raw inputs, each (batch, ...), and return its outputs."""
        first = next(iter(inputs.values()))
        keys = Array(np.arange(first.shape[0]), np.uint32)
        keys.rows = first.rows
        return self.apply(inputs, None if training else keys)[self.network.output]

    def plan(self, graph: Graph, keep: list[Array]) -> Plan:
        """Compile a graph in which the network was called, for the device that it is on."""
        ladder = self._memory_ladder()
        with ladder.in_charge(), steady_as(self._steady):
            return Plan(graph, ladder.device, keep=keep)

    def weights(self) -> State:
        """The layers' weights as they are now, under their keys in a model's state."""
        return {
            f"weights/{layer.name}/{key}": array.map_read()
            for layer in self.network.layers.values()
            for key, array in layer.weights().items()
        }

    def apply(
        self,
        inputs: Mapping[str, Array],
        keys: Array | None,
        build: Callable[[Layer, Any], None] | None = None,
        call: Caller = call_layer,
    ) -> list[Array]:
        """As `Network.apply`, on inputs that are not yet normalised."""
        known, dtype = self.description.normalizers, self.description.dtype
        ready = {key: known[key].emit(x, dtype) if key in known else x for key, x in inputs.items()}
        return self.network.apply(ready, keys, build, call)

    def _pick_output(self, inputs: Mapping[str, Array], steps: Sequence[Array]) -> list[Array]:
        return [steps[self.network.output]]

    def _memory_ladder(self) -> Ladder:
        if self._ladder is None:
            self._ladder = Ladder(self._device or open_device(), allowed=self._fallback)
        return self._ladder

    def _run(
        self,
        samples: Mapping[str, Host],
        purpose: object,
        pick: Callable[[Mapping[str, Array], Sequence[Array]], list[Array]],
        first: int = 0,
    ) -> list[Host]:
        """`pick` emits or chooses the results, once for each `purpose` and batch size."""
        if (runner := self._runners.get(purpose)) is None:
            description = self.description
            forms = {key: (x, description.dtypes[key]) for key, x in description.shapes.items()}
            if _UPSTREAM in samples:
                forms[_UPSTREAM] = self.output_shape, description.dtype

            def emit(inputs: Mapping[str, Array], keys: Array) -> list[Array]:
                unfit = _unfit_samples(inputs) if purpose is None else []
                return [*pick(inputs, self.apply(inputs, keys)), *unfit]

            runner = self._runners[purpose] = Runner(
                forms,
                emit,
                self.plan,
                self.batch_sizes,
                per_sample=self.network.per_sample,
                own_tails=self._own_tails,
            )
        return runner(samples, count_of(samples), first)

    def _build(self, state: State) -> list[Row]:
        """Walk one sample through the layers, so that each can be given its weights."""
        unbuilt, filled = state.pop("unbuilt", False), set[Array]()

        def build(layer: Layer, x: Any) -> None:
            set_float_type(layer, self.description.dtype)
            build_layer(layer, x, generator(0, "weights", layer.name))
            fill(layer)

        def fill(layer: Layer) -> None:
            for key, array in layer.weights().items():
                if not unbuilt and array not in filled:
                    array.mem = state[f"weights/{layer.name}/{key}"].reshape(array.shape)
                    filled.add(array)

        with Graph():
            outputs = self.emit(1, build)[2]
        for layer in self.network.layers.values():
            fill(layer)  # a layer inside another is built when it is called
        self.dtypes = [y.dtype for y in outputs]
        return self._rows_of(outputs)

    def _rows_of(self, outputs: Sequence[Array]) -> list[Row]:
        pairs = zip(self.network.steps, outputs, strict=True)
        return [Row(layer, sources, y.shape[1:]) for (layer, sources), y in pairs]


def _fine_sizes(most: int) -> list[int]:
    """1 to 8, and then four in each doubling, so that under a fifth of a batch is padding; and
    from 64, where nothing but the arithmetic takes time, eight."""
    sizes = [1]
    while sizes[-1] < most:
        bits = sizes[-1].bit_length()
        sizes.append(sizes[-1] + 2 ** max(0, bits - (3 if sizes[-1] < 64 else 4)))
    return sizes


def _unfit_samples(inputs: Mapping[str, Array]) -> list[Array]:
    """If "x" holds floats, one array with 0 for each sample that is finite, and else NaN."""
    x = inputs.get("x")
    if x is None or x.dtype.kind != "f":
        return []
    return [ops.sum(x.reshape(x.shape[0], -1) * 0, axis=1)]


def in_parts(count: int, size: int, compute: Callable[[slice], Host]) -> Host:
    """The results for `count` samples, of which `compute` is given `size` at a time."""
    part = compute(slice(0, size))
    if count <= size:
        return part
    whole = np.empty((count, *part.shape[1:]), part.dtype)
    whole[:size] = part
    for start in range(size, count, size):
        whole[start : start + size] = compute(slice(start, start + size))
    return whole
