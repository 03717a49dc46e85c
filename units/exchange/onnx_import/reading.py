"""Reads ONNX's protobuf messages into a `Program`. Functions are written out on the way."""

import functools
import itertools
import logging
import os
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mokosh.engine import InputError
from mokosh.engine.extras import require
from mokosh.engine.graph.array import Host
from mokosh.kernels.onnx.program import MOST_DEPTH, TYPES, Node, Port, Program

from ..published import Repository
from . import analysis
from .from_pytorch import with_modules_weights
from .layer import OnnxLayer
from .operators.table import OPERATORS
from .tensors import sparse_values, tensor_values

MOST_BYTES = 2**31  # protobuf's limit
MOST_NODES = 200_000  # with functions written out
HALVES = (10, 16)  # ONNX's numbers for float16 and bfloat16


def from_onnx(
    path: str | os.PathLike[str],
    *,
    outputs: str | Sequence[str] | None = None,
    frozen: str | Sequence[str] = (),
    name: str | None = None,
) -> OnnxLayer:
    """An ONNX file as a layer of our own ops, which can be called, trained and saved as any other.

    It takes its inputs in the file's order and shapes, for any number of samples. Its `parameters`
    are the file's float initializers. A call gives the output, or a tuple of several; in a
    network, it gives the first.

    Args:
        path: The file; or a folder that has one, or its name on the Hugging Face Hub.
        outputs: The names of the values to give: outputs of the graph, or of any of its nodes.
            What they do not need is left out.
        frozen: Weights that are not to be trained, by names or patterns such as "encoder.*".
        name: The layer's name.
    """
    return OnnxLayer(read_onnx(path, outputs)[0], frozen=frozen, name=name)


def read_onnx(
    path: str | os.PathLike[str], outputs: str | Sequence[str] | None = None
) -> tuple[Program, dict[str, str]]:
    """The part of a file's graph that gives `outputs`, and its metadata. Halves become float32."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"give the path of an ONNX file, not this {type(path).__name__}.")
    file = Repository(path).onnx()
    model = load_model(file)
    program = program_of(model, file, outputs, widen_halves=True)
    return program, {entry.key: entry.value for entry in model.metadata_props}


def load_model(path: Path) -> Any:
    """A file's ModelProto, without its external data."""
    onnx = require("onnx", "onnx", f"reading {path}")
    protobuf = require("google.protobuf.message", "onnx", f"reading {path}")
    if not path.is_file():
        raise InputError(f"there is no file {path}.")
    if path.stat().st_size >= MOST_BYTES:
        raise InputError(f"{path} is no ONNX file: those hold less than 2 GiB.")
    try:
        data = path.read_bytes()
        if data.startswith(b"version https://git-lfs"):
            raise InputError(f"{path} only points to a file in Git LFS. Run `git lfs pull`.")
        model = onnx.ModelProto.FromString(data)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    except (protobuf.DecodeError, UnicodeDecodeError) as error:  # the second in pure Python
        raise InputError(
            f"{path} is no ONNX file; or it is damaged, cut short, or nested too deeply."
        ) from error
    if not model.graph.output or not model.opset_import:
        raise InputError(f"{path} is no ONNX file, or is cut short: it lacks outputs or an opset.")
    return model


def program_of(
    model: Any,
    path: Path | None = None,
    outputs: str | Sequence[str] | None = None,
    *,
    widen_halves: bool = False,
) -> Program:
    """A ModelProto's graph, which is known to be supported. `path` is where it was read from."""
    source, reader = str(path or "the model"), _Reader(model, path, widen_halves)
    invalid = require("onnx.shape_inference", "onnx", "reading ONNX").InferenceError
    try:
        program = reader.graph(model.graph, _Frame(_opsets(model), ChainMap(), {}, "", 0))
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    except (ValueError, TypeError, LookupError, RuntimeError, invalid) as error:
        raise InputError(f"{source} is damaged: {error!r}") from error
    if model.producer_name == "pytorch":
        program = with_modules_weights(program, model.graph)
    program = analysis.cut_to(program, [outputs] if isinstance(outputs, str) else outputs, source)
    analysis.require_support(program, source)
    if reader.has_halves:
        logging.getLogger("mokosh").warning("%s has 16-bit floats, which run as float32.", source)
    return program


def _opsets(holder: Any) -> dict[str, int]:
    return {"" if x.domain == "ai.onnx" else x.domain: x.version for x in holder.opset_import}


class _Frame(NamedTuple):
    """The graph or the function that nodes are read from.

    Attributes:
        names: For each name that is defined so far, ours. Those of a function get the `prefix`.
        arguments: A function's attributes.
    """

    opsets: Mapping[str, int]
    names: ChainMap[str, str]
    arguments: Mapping[str, Any]
    prefix: str
    depth: int

    def define(self, name: str) -> str:
        if not isinstance(name, str):
            raise InputError(f"the name {name!r} is damaged.")
        if name in self.names.maps[0]:
            raise InputError(f'"{name}" is defined twice.')
        if name:
            self.names[name] = self.prefix + name
        return name and self.names[name]

    def find(self, name: str, user: str) -> str:
        if name and name not in self.names:
            raise InputError(f'{user} uses "{name}", which nothing before it defines.')
        return name and self.names[name]


class _Reader:
    def __init__(self, model: Any, path: Path | None, widen_halves: bool) -> None:
        self._onnx = require("onnx", "onnx", "reading ONNX")
        self._model, self._path, self._widen_halves = model, path, widen_halves
        self._functions = {(x.domain, x.name, x.overload): x for x in model.functions}
        self._numbers, self.has_halves = itertools.count(), False

    def graph(self, graph: Any, outer: _Frame) -> Program:
        frame = outer._replace(names=outer.names.new_child())
        initializers = {frame.define(x.name): self._tensor(x) for x in graph.initializer}
        for x in graph.sparse_initializer:
            initializers[frame.define(x.values.name)] = self._tensor(x)
        free = [x for x in graph.input if x.name not in frame.names.maps[0]]
        inputs = [self._port(x, frame.define(x.name)) for x in free]
        nodes = [node for proto in graph.node for node in self._nodes(proto, frame)]
        outputs = [self._port(x, frame.find(x.name, "an output")) for x in graph.output]
        if not all(port.name for port in (*inputs, *outputs)):
            raise InputError("an input or an output has no name.")
        return Program(nodes, inputs, outputs, initializers)

    def _element_type(self, number: int) -> int:
        if self._widen_halves and number in HALVES:
            self.has_halves = True
            return 1
        return number

    def _type_name(self, number: int) -> str:
        known = self._onnx.TensorProto.DataType
        if number in TYPES:
            return str(TYPES[number])
        return known.Name(number).lower() if number in known.values() else f"the type {number}"

    def _port(self, info: Any, name: str) -> Port:
        kind, tensor = info.type.WhichOneof("value"), info.type.tensor_type
        if kind != "tensor_type":
            return Port(name, kind and kind.removesuffix("_type"))
        lengths = (
            x.dim_value if x.dim_value > 0 else x.dim_param or None for x in tensor.shape.dim
        )
        number = self._element_type(tensor.elem_type)
        dtype = self._type_name(number) if number else None
        return Port(name, dtype, tuple(lengths) if tensor.HasField("shape") else None)

    def _tensor(self, tensor: Any) -> Host:
        """One of a type that Arrays cannot hold is left for `require_support` to name."""
        dense = isinstance(tensor, self._onnx.TensorProto)
        number = self._element_type((tensor if dense else tensor.values).data_type)
        if number not in TYPES:
            return np.array(self._type_name(number))
        values = (tensor_values if dense else sparse_values)(self._onnx, tensor, self._path)
        return values.astype(TYPES[number], copy=False)

    def _nodes(self, proto: Any, frame: _Frame) -> Iterator[Node]:
        if next(self._numbers) > MOST_NODES or frame.depth > MOST_DEPTH:
            raise InputError(
                f"with its functions written out, it has over {MOST_NODES:,} nodes, or nests "
                f"deeper than {MOST_DEPTH}. Those are the limits."
            )
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        op, opset = (
            f"{domain}.{proto.op_type}" if domain else str(proto.op_type),
            frame.opsets.get(domain, 0),
        )
        inputs = [frame.find(name, f"a {op} node") for name in proto.input]
        attributes = dict(self._attributes(proto.attribute, frame))
        outputs = [frame.define(name) for name in proto.output]
        if not outputs or (op in OPERATORS and not opset):
            raise InputError(f"a {op} node has no output, or no opset.")
        has_schema = self._onnx.defs.has(str(proto.op_type), opset, str(domain))
        schema = self._onnx.defs.get_schema(proto.op_type, opset, domain) if has_schema else None
        version = schema.since_version if schema and opset > analysis.LAST_OPSET else opset
        node = Node(op, version, inputs, outputs, attributes, str(proto.name))
        function, defaults = self._functions.get((proto.domain, proto.op_type, proto.overload)), []
        if function is not None:
            defaults = function.attribute_proto
        elif schema is not None and op not in OPERATORS:
            function = self._body_of(schema, proto, inputs, opset)
            defaults = [x.default_value for x in schema.attributes.values() if x.default_value.name]
        elif schema is not None and not schema.min_input <= len(inputs) <= schema.max_input:
            raise InputError(f"{node} cannot have {len(inputs)} inputs.")
        if function is None:
            yield node
        else:
            yield from self._written_out(
                node, function, dict(self._attributes(defaults, frame)), frame
            )

    def _written_out(
        self, call: Node, function: Any, defaults: Mapping[str, Any], outer: _Frame
    ) -> Iterator[Node]:
        given = dict.fromkeys(function.input, "") | dict(
            zip(function.input, call.inputs, strict=False)
        )
        opsets, prefix = {**outer.opsets, **_opsets(function)}, f"{call.op}#{next(self._numbers)}/"
        arguments = {**defaults, **call.attributes}
        frame = _Frame(opsets, ChainMap(given), arguments, prefix, outer.depth + 1)
        for proto in function.node:
            yield from self._nodes(proto, frame)
        for inner, name in zip(function.output, call.outputs, strict=False):
            if name:
                yield Node("Identity", 1, [frame.find(inner, str(call))], [name])

    def _body_of(self, schema: Any, proto: Any, inputs: Sequence[str], opset: int) -> Any:
        """The function that ONNX defines an operator by, if it has one for these types."""
        if versions := schema.context_dependent_function_opset_versions:
            if not all(name in self._types for name in filter(None, inputs)):
                return None
            types = [self._types.get(name, b"") for name in inputs]
            version = max((x for x in versions if x <= opset), default=min(versions))
            make = schema.get_context_dependent_function_with_opset_version
            data = make(version, proto.SerializeToString(), types)
        elif versions := schema.function_opset_versions:
            version = max((x for x in versions if x <= opset), default=min(versions))
            data = schema.get_function_with_opset_version(version)
        else:
            return None
        return self._onnx.FunctionProto.FromString(data) if data else None

    @functools.cached_property
    def _types(self) -> dict[str, bytes]:
        """The TypeProto of each value of the main graph."""
        graph = self._onnx.shape_inference.infer_shapes(self._model).graph
        make = self._onnx.helper.make_tensor_type_proto
        types = {x.name: make(x.data_type, x.dims) for x in graph.initializer}
        types |= {x.name: x.type for x in (*graph.input, *graph.value_info, *graph.output)}
        return {name: kind.SerializeToString() for name, kind in types.items()}

    def _attributes(self, protos: Sequence[Any], frame: _Frame) -> Iterator[tuple[str, Any]]:
        for proto in protos:
            name = "value" if proto.name == "sparse_value" else str(proto.name)
            if not proto.ref_attr_name:
                value = self._value(self._onnx.helper.get_attribute_value(proto), frame)
            elif (value := frame.arguments.get(proto.ref_attr_name)) is None:
                continue
            if name in analysis.TYPE_ATTRIBUTES and isinstance(value, int) and value:
                number = self._element_type(value)
                value = number if number in TYPES else self._type_name(number)
            if name != "consumed_inputs":  # a hint about memory, before opset 6
                yield name, value

    def _value(self, value: Any, frame: _Frame) -> Any:
        if isinstance(value, list):
            return [self._value(item, frame) for item in value]
        if isinstance(value, self._onnx.GraphProto):
            return self.graph(value, frame._replace(depth=frame.depth + 1))
        if isinstance(value, self._onnx.TensorProto | self._onnx.SparseTensorProto):
            return self._tensor(value)
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return value if isinstance(value, int | float) else str(value)
