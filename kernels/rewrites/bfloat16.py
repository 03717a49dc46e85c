"""Decides which of a plan's temporaries a GPU stores in bfloat16, under mixed precision.

- What only tensor cores read would be rounded anyway, so no value changes.
- An activation goes from one product to another. It is a product's result, or is made of such
  activations and of smaller arrays, such as a bias. With an addend of its own size that is
  float32, it stays float32: these are the types that PyTorch's autocast gives.
- A large product also gets a rounded copy of an operand that has to stay float32.

Sums stay float32, and so does all that a maximum, a minimum or a test for equality depends on.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mokosh.engine import Array
from mokosh.engine.graph.recording import Op, storages
from mokosh.engine.memory.storage import Storage

from ..attention import gpu_mixed
from ..attention.ops import Attention, AttentionGradients
from ..attention.problem import Gradients
from ..gpu.bfloat16 import bfloat16_result
from ..gpu.operands import Operand
from ..gpu.product import suits_tensor_cores
from ..ir.expr import Expr, load, loads, nodes, substitute
from ..ir.formula import FormulaOp
from ..ir.loops import Map, Reduce
from ..ir.promotion import FLOAT32
from ..ops.concatenate import Join
from ..ops.conv import AnyConv, AnyConvByInput, AnyConvByWeights
from ..ops.depthwise import Depthwise, DepthwiseByInput, DepthwiseByWeights
from ..ops.matmul import MatMul
from ..ops.pool import MaxPool, SumPool, Unpool
from ..ops.shapes import Take, Transpose

# A rounded copy repays its launch in a product of this many multiplications, if each element is
# fetched this often: once for each group's width along the other operand.
LEAST_WORK, LEAST_FETCHES, GROUP_WIDTH = 2**28, 4, 128

_PRODUCTS = MatMul, AnyConv, AnyConvByInput, AnyConvByWeights
_WINDOWS = MaxPool, SumPool, Unpool, Depthwise, DepthwiseByInput, DepthwiseByWeights
_FORMULAS = Map, Reduce, Join, Take, Transpose, *_PRODUCTS, *_WINDOWS

_Move = Callable[[Array], Array]


class _Output(NamedTuple):
    """`sources` are the arrays of about its size that it is made of. `rounded` says that it comes
    from tensor cores, and `precise` that it is a sum, or the like, which must stay float32."""

    array: Array
    sources: set[Storage]
    rounded: bool = False
    precise: bool = False


@dataclass
class _Uses:
    """Which of an op's arrays its kernels can take in bfloat16.

    Attributes:
        factors: What it rounds to bfloat16 itself. It gains by a copy of those in `hot`.
        inputs: What else it reads. Of that, `compared` must be exact.
        refused: All that it needs in its own type.
    """

    factors: list[Array] = field(default_factory=list)
    hot: list[Array] = field(default_factory=list)
    inputs: list[Array] = field(default_factory=list)
    compared: list[Array] = field(default_factory=list)
    outputs: list[_Output] = field(default_factory=list)
    refused: list[Array] = field(default_factory=list)


def in_bfloat16(ops: Sequence[Op], alive: Collection[Storage]) -> list[Op]:
    """Fused ops, rewritten for their GPU forms alone. What is `alive` stays float32."""
    uses = [_uses(op) for op in ops]
    halves = {storage: _half_of(storage) for storage in _chosen(ops, uses, alive)}
    copies: dict[Storage, Array] = {}
    done: list[Op] = []
    for op, use in zip(ops, uses, strict=True):
        for array in use.hot:
            if array.whole and array.storage not in halves and array.storage not in copies:
                copies[array.storage] = _half_of(array.storage)
                done.append(Map([(copies[array.storage], load(array.all_memory()))]))
                done[-1].owner = op.owner
        rounded = {x.storage: copies[x.storage] for x in use.factors if x.storage in copies}
        if rounded or any(array.storage in halves for array in (*op.reads, *op.writes)):
            done.append(_rewritten(op, _mover(halves.get), _mover(rounded.get)))
        else:
            done.append(op)
        for array in op.writes:
            copies.pop(array.storage, None)
    return done


def _half_of(storage: Storage) -> Array:
    return bfloat16_result((storage.nbytes // FLOAT32.itemsize,))


def _chosen(ops: Sequence[Op], uses: Sequence[_Uses], alive: Collection[Storage]) -> set[Storage]:
    outputs = [output for use in uses for output in use.outputs]
    writers = Counter(storage for op in ops for storage in storages(op.writes))
    refused = {array.storage for use in uses for array in use.refused}
    refused |= {x.storage for op in ops for x in (*op.reads, *op.writes) if x.dtype != FLOAT32}
    free = {x.array.storage for x in outputs} - refused
    free = {x for x in free if x.result and x not in alive and writers[x] == 1}
    factors = {array.storage for use in uses for array in use.factors}
    inputs = {array.storage for use in uses for array in use.inputs}

    exact = {array.storage for use in uses for array in use.compared}
    for output in reversed(outputs):
        if output.array.storage in exact:
            exact |= output.sources
    after_product = set[Storage]()
    for array, sources, rounded, precise in outputs:
        allowed = array.storage in free and array.storage not in exact and not precise
        if allowed and (rounded or sources) and sources <= after_product:
            after_product.add(array.storage)
    activations = after_product & factors
    for output in reversed(outputs):
        if output.array.storage in activations:
            activations |= output.sources
    return activations | ((free & factors) - inputs)


def _uses(op: Op) -> _Uses:
    if isinstance(op, Attention | AttentionGradients) and gpu_mixed.suits(op.problem):
        return _uses_of_attention(op)
    if isinstance(op, _FORMULAS):
        return _uses_of_formula(op)
    return _Uses(refused=[*op.reads, *op.writes])


def _uses_of_attention(op: Attention | AttentionGradients) -> _Uses:
    problem = op.problem
    factors = [problem.q, problem.k, problem.v]
    if isinstance(op, Attention):
        results = [op.output]
    else:
        results = [op.gradients.by_q, op.gradients.by_k, op.gradients.by_v]
        factors.append(op.gradients.by_output)
    taken = {*factors, *results}
    large = problem.scores * problem.width >= LEAST_WORK
    return _Uses(
        factors=factors,
        hot=factors if large and problem.queries >= LEAST_FETCHES * GROUP_WIDTH else [],
        outputs=[_Output(array, set(), rounded=True) for array in results],
        refused=[array for array in (*op.reads, *op.writes) if array not in taken],
    )


def _uses_of_formula(op: FormulaOp) -> _Uses:
    values = [value for _, value in op.formula]
    use = _Uses(inputs=loads(values), compared=_compared(values))
    core = _Output(op.writes[0], set(), precise=True)
    if isinstance(op, Reduce):
        use.inputs += op.operands
        extreme = op.reduction.kind in ("max", "min")
        use.compared += op.operands if extreme else _compared(op.reduction.values)
    elif isinstance(op, _WINDOWS):
        use.inputs += op.operands
        batches = [x for at, x in enumerate(op.operands) if at != op.weights_at]
        floats = {array.storage for array in batches if array.dtype.kind == "f"}
        core = _Output(core.array, floats, precise=op.by_weights)
    elif isinstance(op, _PRODUCTS) and (pair := op.gpu_operands()) and suits_tensor_cores(*pair):
        _add_factors(use, pair, math.prod(op.shape) * pair[0].depth)
        core = _Output(core.array, set(), rounded=True)
    else:
        use.refused += op.operands

    for target, value in op.formula:
        leaves = _leaves(value)
        arrays = [leaf.value for leaf in leaves if leaf.function == "load"]
        sources = {x.storage for x in arrays if x.layout.unbroadcast().size >= target.size}
        if any(leaf.function == "core" for leaf in leaves):
            use.outputs.append(core._replace(array=target, sources=sources | core.sources))
        else:
            use.outputs.append(_Output(target, sources))
        if not target.whole:
            use.refused.append(target)
    return use


def _add_factors(use: _Uses, pair: tuple[Operand, Operand], work: int) -> None:
    for operand, other in (pair, pair[::-1]):
        if operand.run % 2:  # `cp.async` takes no less than four bytes
            use.refused.append(operand.array)
            continue
        use.factors.append(operand.array)
        fetches = work / min(other.outer, GROUP_WIDTH) / operand.array.size
        if work >= LEAST_WORK and fetches >= LEAST_FETCHES:
            use.hot.append(operand.array)


def _leaves(value: Expr) -> list[Expr]:
    """The floats that `value` is worked out from, other than by way of a test or an integer."""
    wanted, leaves = {value}, []
    for node in reversed(nodes([value])):
        if node in wanted and node.dtype.kind == "f":
            wanted.update(node.args)
            if not node.args:
                leaves.append(node)
    return leaves


def _compared(values: Iterable[Expr]) -> list[Array]:
    """What tests for equality depend on. One side may be stored, and the other worked out again."""
    tests = [
        node
        for node in nodes(values)
        if node.function in ("equal", "not_equal")
        and node.args[0].dtype.kind == "f"
        and all(side.function != "constant" for side in node.args)
    ]
    return loads(tests)


def _mover(half_of: Callable[[Storage], Array | None]) -> _Move:
    """A function that gives an array's place in its storage's half, if there is one."""
    moved: dict[Array, Array] = {}

    def move(array: Array) -> Array:
        half = half_of(array.storage)
        return array if half is None else moved.setdefault(array, half.seen_as(array.layout))

    return move


def _rewritten(op: Op, stored: _Move, copied: _Move) -> Op:
    def factor(array: Array) -> Array:
        return stored(copied(array))

    if isinstance(op, FormulaOp):
        return _rewritten_formula(op, stored, factor)
    assert isinstance(op, Attention | AttentionGradients)
    old = op.problem
    problem = replace(old, q=factor(old.q), k=factor(old.k), v=factor(old.v))
    if isinstance(op, Attention):
        new: Op = Attention(problem, stored(op.output), op.statistics)
    else:
        was = op.gradients
        results = map(stored, (was.by_q, was.by_k, was.by_v))
        gradients = Gradients(factor(was.by_output), was.statistics, was.dots, *results)
        new = AttentionGradients(problem, gradients)
    new.owner, new.origin = op.owner, op.origin
    return new


def _rewritten_formula(op: FormulaOp, stored: _Move, operand: _Move) -> Op:
    def widened(array: Array) -> Expr | None:
        return None if stored(array) is array else Expr("load", [], FLOAT32, stored(array))

    values = substitute([value for _, value in op.formula], widened)
    formula = list(zip(map(stored, op.writes), values, strict=True))
    if isinstance(op, Reduce):
        return op.with_values(substitute(op.reduction.values, widened)).with_formula(formula)
    moved = copy.copy(op)
    moved.operands = list(map(operand, op.operands))
    return moved.with_formula(formula)
