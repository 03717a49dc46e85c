"""The ops. In a graph, calling one records it; elsewhere it computes at once."""

from mokosh.engine.graph.array import OPERATORS

from . import frontend as frontend
from .attention.function import scaled_dot_product_attention
from .blocking.gathering import with_gathers as _with_gathers
from .blocking.segments import in_segments as _in_segments
from .control.scan import scan
from .control.while_loop import while_loop
from .draws.generator import Generator
from .ir import writes as _writes
from .ir.calculus import copy as _copy
from .ops.activations import (
    elu,
    gelu,
    hardswish,
    leaky_relu,
    prelu,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
    tanh,
)
from .ops.concatenate import concatenate, narrow
from .ops.conv import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from .ops.elementwise import (
    abs,
    add,
    assign,
    cast,
    cos,
    divide,
    equal,
    erf,
    exp,
    less,
    less_equal,
    log,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    power,
    sin,
    sqrt,
    subtract,
    where,
)
from .ops.group_norm import group_norm
from .ops.losses import (
    binary_cross_entropy,
    cross_entropy,
    huber,
    mean_absolute_error,
    mean_squared_error,
)
from .ops.matmul import matmul
from .ops.normalization import batch_norm, layer_norm, rms_norm
from .ops.pool import avg_pool, avg_pool1d, avg_pool3d, max_pool, max_pool1d, max_pool3d
from .ops.random import dropout, normal, uniform
from .ops.resample import upsample
from .ops.shapes import reshape, stop_gradient, take, transpose
from .ops.statistics import argmax, argmin, max, mean, min, sum
from .ordering.ranks import top_k
from .rewrites import slices as _slices
from .rewrites.bfloat16 import in_bfloat16 as _in_bfloat16
from .rewrites.blocks import in_blocks as _in_blocks
from .tracing import units as _traced_units
from .tracing.function import trace

__all__ = [
    "Generator",
    "abs",
    "add",
    "argmax",
    "argmin",
    "assign",
    "avg_pool",
    "avg_pool1d",
    "avg_pool3d",
    "batch_norm",
    "binary_cross_entropy",
    "cast",
    "concatenate",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cos",
    "cross_entropy",
    "divide",
    "dropout",
    "elu",
    "equal",
    "erf",
    "exp",
    "gelu",
    "group_norm",
    "hardswish",
    "huber",
    "layer_norm",
    "leaky_relu",
    "less",
    "less_equal",
    "log",
    "matmul",
    "max",
    "max_pool",
    "max_pool1d",
    "max_pool3d",
    "maximum",
    "mean",
    "mean_absolute_error",
    "mean_squared_error",
    "min",
    "minimum",
    "multiply",
    "narrow",
    "negative",
    "normal",
    "not_equal",
    "power",
    "prelu",
    "relu",
    "reshape",
    "rms_norm",
    "scaled_dot_product_attention",
    "scan",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "sqrt",
    "stop_gradient",
    "subtract",
    "sum",
    "take",
    "tanh",
    "top_k",
    "trace",
    "transpose",
    "uniform",
    "upsample",
    "where",
    "while_loop",
]

OPERATORS.update(
    add=add,
    assign=assign,
    copy=_copy,
    in_bfloat16=_in_bfloat16,
    in_blocks=_in_blocks,
    in_segments=_in_segments,
    with_gathers=_with_gathers,
    embed=_slices.embed,
    add_gradients=_slices.add_gradients,
    part_of=_writes.part_of,
    put_in=_writes.put_in,
    all_but=_writes.all_but,
    matmul=matmul,
    trace_unit=_traced_units.trace_unit,
    multiply=multiply,
)
