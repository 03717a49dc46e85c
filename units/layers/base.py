"""A layer is its weights and a call.

`build_layer` makes the weights and `call_layer` emits the ops, for every caller alike: a Trainer's
units, a saved model, the gradient check and `layer(x)`. All that differs between two calls is in
their `Call`, so a layer holds nothing of the place where it is used.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np

from mokosh import kernels as ops
from mokosh.engine import Array, InputError, OpUnit, Unit, WorkflowError
from mokosh.engine.graph.array import Host, Shape
from mokosh.engine.graph.origin import call_as
from mokosh.engine.memory.storage import Storage
from mokosh.engine.random import generator, random_key
from mokosh.engine.runs.files import under
from mokosh.engine.workflow.unit import made_at, require_unprepared
from mokosh.loaders import Normalizer
from mokosh.loaders.pipeline.base import Modes, checked_modes

from ..uses import Key, Use
from .annotations import takes_one_array
from .direct import as_batch, draw_keys, next_generator, with_gradients
from .members import held_by, note_owner, replaced
from .sequences.carried import Carried
from .spatial.series import as_series, keep_mask, mask_of, series_of

Tensors = Mapping[str, Host]

_CHANNELS_LAST = ("matrix", "recurrent", "attention", "transformer block")  # in PyTorch too
_flattened: WeakKeyDictionary[Storage, Shape] = WeakKeyDictionary()
_under_way: ContextVar[_Forward | None] = ContextVar("layer", default=None)


class Call(NamedTuple):
    """What a layer is told besides its input.

    Attributes:
        keys: uint32 (batch,): a random key for each sample; or what emits them when asked.
        repeat: How many earlier places of the same network have this layer.
        normalizers: Gives, for each input, the normalizer that it has been through, with a scale
            for each element of a sample.
        carried: Where stateful layers keep their state. With None, as in a Model, they keep none.
        mask: Gives the real steps of ragged sequences, bool (batch, time). A layer that takes a
            mask, and is given none, gets this one; or after a stride, what that has made of it.
    """

    training: bool
    keys: Array | Callable[[], Array] | None = None
    repeat: int = 0
    normalizers: Callable[[], Sequence[Normalizer]] | None = None
    carried: Carried | None = None
    mask: Callable[[], Array] | None = None


class _Forward(NamedTuple):
    """A `forward` under way. `path` has the layers around it too, and `calls` counts its own."""

    layer: Layer
    call: Call
    path: str
    calls: Iterator[int]


class Pretrained(NamedTuple):
    """Weights that wait for a layer to be built."""

    source: str
    tensors: Tensors
    from_pytorch: bool


class Layer(OpUnit):
    """A function of a batch, with weights. Override `forward`, and `build` if it has weights.

    The backward pass follows from the ops that `forward` calls. A layer that is given several
    keys gets a list of Arrays as its `x`. In `forward`, `self.keys` has one random key for each
    sample: uint32 (batch,).

    A layer can be called: `layer(x)`. So `forward` may call layers that it holds as attributes,
    or in lists and dicts there. Their weights then join its own, under keys such as "inner.bias".

    A layer can also be linked into a workflow, as a unit that maps `input` to `output`. In a
    Trainer, that unit is its first place.

    Args:
        name: Its name in weights' keys, summaries and errors. By default its class's, numbered.

    Attributes:
        parameters: The Arrays that the solver trains, by name.
        buffers: The other Arrays that belong to the model, such as running statistics.
    """

    state_names = ("parameters", "buffers")
    input: Array
    _pytorch_kind: ClassVar[str | None] = None  # what PyTorch's weights for it look like
    _index_limit: int | None = None  # it takes whole numbers below this
    _takes_mask: ClassVar[bool] = False  # its `x` may be [sequences, mask]
    _takes_memory: ClassVar[bool] = False  # a second sequence may follow, with its own mask
    _is_imported: ClassVar[bool] = False  # a whole network from elsewhere: see `is_imported`
    _tied_to: Layer | None = None  # a layer elsewhere in the network, whose weights it uses
    _weights_to_come: Pretrained | None = None
    _kept_from_solvers = False
    _weightless = False  # with these arguments, its `build` makes none
    _network_type: np.dtype[Any] = np.dtype(np.float32)
    _call_as_unit = Call(training=True, carried=Carried())
    _build_key: int | None = None  # once it is built, what seeds the layers inside it
    _built_by_call = False
    _next_key: Array | None = None  # of the samples, in calls outside a Trainer
    _members_to_come: Pretrained | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer = super().__new__(cls)
        vars(layer).update(_given=(args, kwargs), parameters={}, buffers={})
        return layer.demand("input")

    def __init__(self, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.parameters: dict[str, Array]
        self.buffers: dict[str, Array]

    def build(self, x: Any, rng: np.random.Generator) -> None:
        """Make `parameters` and `buffers`. It is called once, before the first `forward`.

        Args:
            x: An Array (batch, ...), or a list of them. Only its shape and type are known.
            rng: For the first values. It follows from the run's seed and the layer's name.
        """

    def forward(self, x: Any, training: bool) -> Array:
        """Emit the ops for one batch, and return the output, (batch, ...).

        Args:
            x: An Array (batch, ...), or a list of them. Annotated as `Array`, a list is refused.
            training: It is called once with True, and again with False for each evaluation.
        """
        raise NotImplementedError

    def __call__(self, *inputs: Any, training: bool | None = None) -> Array:
        """The output for a batch. The first call builds the weights; `set_seed` seeds them.

        It is computed at once; or recorded, under a Graph, in an OpUnit or in a traced function.

        Args:
            inputs: Arrays or ndarrays, each (batch, ...). The weights take the float type of the
                first that it is given, and later floats are converted to it.
            training: False for evaluation, which matters to such as Dropout and BatchNorm. By
                default it is True; or inside another layer's `forward`, as it is there.
        """
        if len(inputs) == 1 and isinstance(inputs[0], list | tuple):
            several = inputs[0] and all(isinstance(x, Array) for x in inputs[0])
            inputs = tuple(inputs[0]) if several else inputs
        arrays = [as_batch(x, self.name) for x in inputs]
        if not arrays or not arrays[0].ndim or not arrays[0].size:
            raise InputError(f"{self.name} takes a batch, with its samples along the first axis.")
        with with_gradients():
            if (outer := _under_way.get()) is not None:
                return _call_inside(outer, self, arrays, training)
            if all(x.ndim == 1 and x.dtype.kind == "f" for x in arrays) and builds_weights(self):
                raise InputError(
                    f"{self.name} takes a batch, and a vector could be one sample or many. Give "
                    "it x[None] for one, or x[:, None] for many."
                )
            if self._build_key is None:
                build_layer(self, one_or_list(arrays), next_generator())
                self._built_by_call = True
            x = _ready_for(self, arrays)
            call = Call(training is None or training, own_keys(self, x), carried=Carried())
            return call_layer(self, x, call)

    def on(self, *inputs: Key, to: str | None = None, modes: Modes = None) -> Use:
        """This layer in one place of a network. All its places share its weights.

        Args:
            inputs: Keys of the batch, or of earlier layers. `...`, the default, is the output of
                the layer before.
            to: A key for the output.
            modes: Some of "train", "valid", "test" and "infer". In the others it is left out.
        """
        return Use(self, inputs or (...,), to, checked_modes(modes))

    def freeze(self) -> Self:
        """Keep every solver off its weights. Gradients still pass through it."""
        require_unprepared(self, "weights")
        self._kept_from_solvers = True
        for _, member in self._members():
            member._kept_from_solvers = True
        return self

    def weights(self) -> dict[str, Array]:
        """Its parameters and then its buffers, by name."""
        return self.parameters | self.buffers

    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments by name, with which a saved model makes the layer again."""
        args, kwargs = self._given
        names = list(inspect.signature(type(self).__init__).parameters)[1:]
        return dict(zip(names, args, strict=False)) | dict(kwargs)

    def initialize(self) -> None:
        """As a unit: build the weights for `input`."""
        build_layer(self, linked_input(self), generator(self.seed, "weights", self.path))

    def emit(self) -> None:
        """As a unit: set `output` to the call on `input`."""
        self.output = call_layer(self, linked_input(self), self._call_as_unit)

    def __getattr__(self, name: str) -> Any:
        if name == "keys" and (call := current_call(self)) and call.keys is not None:
            return _keys_of(call)
        return super().__getattr__(name)

    def _float_type(self, x: Array) -> np.dtype[Any]:
        return x.dtype if x.dtype.kind == "f" else self._network_type

    def _unbuilt_twin(self) -> Layer:
        return type(self)(**replaced(self.arguments(), Layer, functools.cache(unbuilt_copy)))

    def _members(self) -> Iterator[tuple[str, Layer]]:
        """The layers that it holds, each with the start of its weights' keys."""
        return held_by(self, Layer)

    def _holder_of(self, key: str) -> type:
        """The class of the layer, or of the module in it, that has this weight."""
        return type(self)

    def _from_pytorch(self, tensors: Tensors, x: Array) -> Tensors:
        """A PyTorch module's tensors, with the names and layouts of `weights`."""
        return tensors


def build_layer(layer: Layer, x: Any, rng: np.random.Generator, path: str = "") -> None:
    """Make a layer's weights for inputs like `x`, and fill in any that were loaded for it.

    One that was built by a call keeps the weights that it has.
    """

    def build() -> None:
        _require_inputs_fit(layer, x)
        if not layer._built_by_call:
            layer.build(x, rng)
            layer._build_key = int(rng.integers(2**32))
        for key, array in layer.parameters.items():
            note_owner(array, layer, key)

    call_as(path or layer.name, made_at(layer), build)
    _take_loaded_weights(layer, x)


def _take_loaded_weights(layer: Layer, x: Any) -> None:
    if layer._weights_to_come is None:
        return
    (source, tensors, from_pytorch), layer._weights_to_come = layer._weights_to_come, None
    if from_pytorch:
        flattened = isinstance(x, Array) and x.ndim == 2 and image_shape(x)
        if flattened and layer._pytorch_kind != "matrix":
            raise InputError(
                f"{layer.name} cannot take {source}: PyTorch flattens in another order."
            )
        tensors = layer._from_pytorch(tensors, x)
    mine = {key: array.shape for key, array in layer.weights().items()}
    inside = tuple(f"{key}." for key, _ in layer._members())
    later = {key: x for key, x in tensors.items() if key.startswith(inside) and key not in mine}
    theirs = {key: values.shape for key, values in tensors.items() if key not in later}
    if mine != theirs:
        raise InputError(f"{layer.name} has the weights {mine}, but {source} gives {theirs}.")
    for key, member in layer._members() if from_pytorch else ():
        if builds_weights(member) and not tied_layer(member) and not under(tensors, f"{key}."):
            raise InputError(f'{source} has no weights for "{key}" of {layer.name}.')
    for key, array in layer.weights().items():
        array.map_invalidate()[...] = tensors[key]
    layer._members_to_come = Pretrained(source, later, from_pytorch) if later else None


def call_layer(layer: Layer, x: Any, call: Call, path: str = "") -> Array:
    """Emit a built layer's ops on `x`, an Array or a list of them, and return its output."""
    if call.repeat and call.keys is not None:  # each place of a shared Dropout has its own mask
        call = call._replace(keys=_varied(_keys_of(call), call.repeat))

    def forward() -> Array:
        _require_inputs_fit(layer, x)
        output = layer.forward(_with_mask(layer, x, call), training=call.training)
        if not isinstance(output, Array):
            raise WorkflowError(f"forward() of {layer.name} must return an Array, not {output!r}.")
        return output

    token = _under_way.set(_Forward(layer, call, path or layer.name, itertools.count()))
    try:
        output = call_as(path or layer.name, made_at(layer), forward)
    finally:
        _under_way.reset(token)
    if output.storage.weak and output.dtype.kind == "f":  # as from dividing whole numbers
        output = ops.cast(output, layer._network_type)
    image = isinstance(x, Array) and output.ndim == 2 and not layer.parameters and image_shape(x)
    if image and output.shape[1:] == (math.prod(image),):
        _flattened[output.storage] = image
    if layer._pytorch_kind in _CHANNELS_LAST and layer._index_limit is None:
        as_series(output, channels_first=False)
    if call.mask is not None and (mask := mask_of(as_list(x)[0], call.mask())) is not None:
        keep_mask(output, mask)
    return output


def _with_mask(layer: Layer, x: Any, call: Call) -> Any:
    """`x`, with the mask after each ragged sequence, unless it has a mask or lengths already."""
    if call.mask is None or not layer._takes_mask:
        return x
    if not layer.forward.__module__.startswith("mokosh."):  # a user's subclass may expect none
        return x
    least = 3 if layer._takes_memory else 2  # axes of a memory, or of a state
    if any(other.dtype.kind != "f" or other.ndim < least for other in as_list(x)[1:]):
        return x
    inputs = []
    for at, part in enumerate(as_list(x)):
        mask = mask_of(part, call.mask()) if at == 0 or layer._takes_memory else None
        inputs += [part] if mask is None else [part, mask]
    return one_or_list(inputs)


def _call_inside(
    outer: _Forward, layer: Layer, arrays: list[Array], training: bool | None
) -> Array:
    """A call from another layer's `forward`. That layer seeds this one, and takes its weights."""
    holder = outer.layer
    key = next((key for key, member in holder._members() if member is layer), None)
    if key is None and builds_weights(layer) and not (is_frozen(layer) and layer.weights()):
        raise WorkflowError(
            f"{holder.name} calls a {layer.name} that it does not hold, whose weights would be "
            "neither trained nor saved. Make it in __init__ or build, as an attribute."
        )
    path, name = f"{outer.path}.{key or layer.name}", key or layer.name
    layer._kept_from_solvers |= is_frozen(holder)
    loaded = holder._members_to_come
    if loaded is not None and (tensors := under(loaded.tensors, f"{key}.")):
        layer._weights_to_come = loaded._replace(tensors=tensors)
        rest = {k: x for k, x in loaded.tensors.items() if not k.startswith(f"{key}.")}
        holder._members_to_come = loaded._replace(tensors=rest)
    if layer._build_key is None:
        set_float_type(layer, holder._network_type)
        build_layer(layer, one_or_list(arrays), generator(holder._build_key or 0, name), path)
        layer._built_by_call = True
    x = _ready_for(layer, arrays)
    number = next(outer.calls)
    salt = random_key(holder.name, name, number) >> 1
    keys = own_keys(layer, x)
    if outer.call.keys is not None:
        keys = functools.cache(lambda: _varied(_keys_of(outer.call), salt))
    carried = outer.call.carried and outer.call.carried.inside(f"{name}:{number}")
    training = outer.call.training if training is None else training
    call = Call(training, keys, carried=carried, mask=outer.call.mask)
    output = call_layer(layer, x, call, path)
    if key is not None:
        holder.parameters |= {f"{key}.{k}": array for k, array in layer.parameters.items()}
        holder.buffers |= {f"{key}.{k}": array for k, array in layer.buffers.items()}
    return output


def _ready_for(layer: Layer, arrays: list[Array]) -> Any:
    """The `x` of a built layer that is called: its floats have the type of its weights."""
    _take_loaded_weights(layer, one_or_list(arrays))
    dtype = next((x.dtype for x in layer.parameters.values() if x.dtype.kind == "f"), None)
    if dtype is not None and index_limit(layer) is None:
        other = [x.dtype.kind == "f" and x.dtype != dtype for x in arrays]
        arrays = [ops.cast(x, dtype) if odd else x for x, odd in zip(arrays, other, strict=True)]
    return one_or_list(arrays)


def own_keys(layer: Layer, x: Any) -> Callable[[], Array]:
    """Emits, when asked, random keys for a call outside a Trainer. They differ at each call."""

    def draw() -> Array:
        if layer._next_key is None:
            layer._next_key = Array(layer._build_key or 0, np.uint32)
        return draw_keys(layer._next_key, as_list(x)[0])

    return functools.cache(draw)


def _keys_of(call: Call) -> Array:
    assert call.keys is not None
    return call.keys if isinstance(call.keys, Array) else call.keys()


def _varied(keys: Array, salt: int) -> Array:
    return ops.add(ops.multiply(keys, 2 * salt + 1), salt)


def current_call(layer: Layer) -> Call | None:
    """The call that this layer's `forward` is serving, if any."""
    under_way = _under_way.get()
    return under_way.call if under_way is not None and under_way.layer is layer else None


def is_inside_a_layer() -> bool:
    """Whether some layer's `forward` is under way."""
    return _under_way.get() is not None


def place_as_unit(layer: Layer, call: Call) -> Layer:
    """Say how the layer is called where it is linked into a workflow itself."""
    layer._call_as_unit = call
    return layer


def set_float_type(layer: Layer, dtype: np.dtype[Any]) -> None:
    """Say, before building, what type of weights and outputs inputs of whole numbers lead to."""
    layer._network_type = dtype


def unbuilt_copy(layer: Layer) -> Layer:
    """A new layer of the same class and arguments."""
    twin = layer._unbuilt_twin()
    restore_ties({"": twin}, ties_among({"": layer}))
    return twin


def ties_among(layers: Mapping[str, Layer]) -> dict[str, str]:
    """The path of each tied layer in a network, with that of the layer whose weights it uses."""
    found = _by_path(layers)
    paths = {layer: path for path, layer in found.items()}
    return {path: paths[x._tied_to] for path, x in found.items() if x._tied_to in paths}


def restore_ties(layers: Mapping[str, Layer], ties: Mapping[str, str]) -> None:
    """Tie layers that were made anew, one by one. Those that a `build` makes, it ties itself."""
    found = _by_path(layers)
    for path, source in ties.items():
        if path in found and source in found:
            found[path]._tied_to = found[source]


def tied_layer(layer: Layer) -> Layer | None:
    """The one whose weights it uses, if any."""
    return layer._tied_to


def _by_path(layers: Mapping[str, Layer]) -> dict[str, Layer]:
    found = dict(layers)
    for path, layer in layers.items():
        found |= _by_path({f"{path}/{key}": member for key, member in layer._members()})
    return found


def copy_with_weights(layer: Layer) -> Layer:
    """An `unbuilt_copy` that will start from this one's weights, and is frozen if this one is."""
    twin = unbuilt_copy(layer)
    twin._weights_to_come, twin._kept_from_solvers = layer._weights_to_come, is_frozen(layer)
    if weights := {key: np.array(array) for key, array in layer.weights().items()}:
        twin._weights_to_come = Pretrained(layer.name, weights, from_pytorch=False)
    return twin


def is_built(layer: Layer) -> bool:
    return layer._build_key is not None


def is_frozen(layer: Layer) -> bool:
    return layer._kept_from_solvers


def is_imported(layer: Layer) -> bool:
    """Whether it is a whole network that was written for another library. That takes its data as
    it is, may take ids, and may have parameters that no loss reaches."""
    return layer._is_imported


def builds_weights(layer: Layer) -> bool:
    """Whether it or a layer in it has a `build`. Unlike `weights`, this is known beforehand."""
    inside = (builds_weights(member) for _, member in layer._members())
    return (type(layer).build is not Layer.build and not layer._weightless) or any(inside)


def layers_within(layer: Layer) -> Iterator[Layer]:
    """The layer itself, and those that it holds, however deep."""
    yield layer
    for _, member in layer._members():
        yield from layers_within(member)


def index_limit(layer: Layer) -> int | None:
    """For a layer that takes whole numbers, the one that they must stay below."""
    return layer._index_limit


def image_shape(x: Array) -> Shape | None:
    """That of a sample that PyTorch has with its channels first, even if it has been flattened."""
    if x.ndim in (4, 5) or ((series := series_of(x)) and series.channels_first):
        return x.shape[1:]
    image = _flattened.get(x.storage)
    return image if image and x.shape[1:] == (math.prod(image),) else None


def _require_inputs_fit(layer: Layer, x: Any) -> None:
    if isinstance(x, list) and takes_one_array(layer.forward):
        raise WorkflowError(f"{layer.name} takes one input, not {len(x)}. Join them with Concat.")


def input_names(count: int) -> list[str]:
    """The attributes to which a layer's inputs are linked."""
    return ["input", *(f"input:{n}" for n in range(2, count + 1))]


def linked_input(unit: Unit) -> Any:
    count = 1 + sum(name.startswith("input:") for name in unit.links())
    return one_or_list([getattr(unit, name) for name in input_names(count)])


def one_or_list(items: Sequence[Any]) -> Any:
    return items[0] if len(items) == 1 else list(items)


def as_list(x: Any) -> list[Any]:
    return list(x) if isinstance(x, list | tuple) else [x]


def initial_weights(
    shape: Sequence[int], like: Array, rng: np.random.Generator, inputs: int | None = None
) -> Array:
    """Uniform, with a variance of one over `inputs`: by default, all the axes but the last."""
    limit = math.sqrt(3 / (inputs or math.prod(shape[:-1])))
    values = np.empty(shape, like.dtype if like.dtype.kind == "f" else "f4")
    for piece in np.array_split(values.reshape(-1), 1 + values.size // 2**20):
        piece[:] = rng.uniform(-limit, limit, len(piece))  # drawn as float64, so never all at once
    return Array(values)


def renamed_weight(tensors: Tensors, weights: Host) -> Tensors:
    return {"weights": weights, **{key: x for key, x in tensors.items() if key != "weight"}}
