"""The two ops: attention, and its gradients by the queries, keys and values."""

import math
from collections.abc import Collection, Hashable, Sequence

import numpy as np

from mokosh.engine import Array
from mokosh.engine.cpu.ir import Kernel
from mokosh.engine.cpu.target import Target
from mokosh.engine.gpu.source import GpuKernel, GpuTarget
from mokosh.engine.graph.recording import Memory, Op
from mokosh.engine.memory.storage import Storage

from ..ir.onnx import OnnxGraph
from ..ir.signature import Signature
from . import cpu_step, gpu, gpu_mixed
from . import problem as reference
from .cpu_backward import backward_kernels
from .cpu_forward import forward_kernel
from .problem import Gradients, Problem


class Attention(Op):
    """Writes `output`, (*stack, queries, value_width); and `statistics`, for a gradient."""

    takes_views = True

    def __init__(self, problem: Problem, output: Array, statistics: Array | None) -> None:
        self.problem, self.output, self.statistics = problem, output, statistics
        self.reads = problem.arrays
        self.writes = [output] if statistics is None else [output, statistics]

    def trim(self, needed: Collection[Storage]) -> Op:
        if self.statistics is None or self.statistics.storage in needed:
            return self
        trimmed = Attention(self.problem, self.output, None)
        trimmed.origin = self.origin
        return trimmed

    def signature(self) -> tuple[Hashable, Sequence[Array]]:
        signature = Signature()
        return signature.of([type(self), self.problem, self.writes]), signature.arrays

    def reference(self, memory: Memory) -> None:
        reference.forward(self.problem, memory, self.output, self.statistics)

    def cpu(self, target: Target) -> list[Kernel]:
        if self.statistics is None and cpu_step.suits(self.problem):
            return [cpu_step.step_kernel(target, self.problem, self.output)]
        return [forward_kernel(target, self.problem, self.output, self.statistics)]

    def gpu(self, target: GpuTarget) -> list[GpuKernel]:
        write = gpu_mixed.forward_kernel if _is_mixed(target, self.problem) else gpu.forward_kernel
        return [write(target, self.problem, self.output, self.statistics)]

    def onnx(self, graph: OnnxGraph) -> None:
        problem = self.problem
        if problem.seeds is not None or problem.offset is not None:
            raise graph.refusal("attention with dropout or an offset")
        whole = graph.exact and len(problem.stack) in (1, 2)
        values = (_as_one_node if whole else _as_products)(graph, problem)
        graph.store(self.output, values)


def _is_mixed(target: GpuTarget, problem: Problem) -> bool:
    return target.tensor_cores and not target.tf32 and gpu_mixed.suits(problem)


def _as_one_node(graph: OnnxGraph, problem: Problem) -> str:
    """ONNX's Attention, which has one axis of heads, and is read back as this op."""
    arrays = [problem.q, problem.k, problem.v]
    if problem.bias is not None:
        rank = problem.bias.ndim
        mask = problem.bias.layout.unbroadcast().permuted([*range(rank - 2), rank - 1, rank - 2])
        arrays.append(problem.bias.seen_as(mask.broadcast((*mask.shape[:-1], problem.keys))))
    names, heads = [*map(graph.value, arrays)], graph.constant([1])
    if len(problem.stack) == 1:
        names = [graph.node("Unsqueeze", name, heads) for name in names]
    options = {"is_causal": int(problem.causal), "scale": float(problem.scale)}
    values = graph.node("Attention", *names, opset=23, **options)
    return graph.node("Squeeze", values, heads) if len(problem.stack) == 1 else values


def _as_products(graph: OnnxGraph, problem: Problem) -> str:
    rank, dtype = len(problem.stack), problem.q.dtype
    swap = [*range(rank), rank + 1, rank]
    q = graph.node("Mul", graph.value(problem.q), graph.constant(problem.scale, dtype))
    scores = graph.node("MatMul", q, graph.transposed(graph.value(problem.k), swap))
    hidden = graph.constant(-math.inf, dtype)
    if problem.bias is not None:
        bias = problem.bias.seen_as(problem.bias.layout.unbroadcast())
        scores = graph.node("Add", scores, graph.transposed(graph.value(bias), swap))
    if problem.causal:
        places = np.arange(problem.keys), np.arange(problem.queries)[:, None]
        later = graph.node("Greater", *map(graph.constant, places))
        scores = graph.node("Where", later, hidden, scores)
    values = graph.node("MatMul", graph.node("Softmax", scores), graph.value(problem.v))
    if problem.bias is None:
        return values
    blind = graph.node("Equal", graph.node("ReduceMax", scores, graph.constant([-1])), hidden)
    return graph.node("Where", blind, graph.constant(0, dtype), values)


class AttentionGradients(Op):
    """Works out the weights again, a block at a time, and from them all three gradients."""

    takes_views = True

    def __init__(self, problem: Problem, gradients: Gradients) -> None:
        self.problem, self.gradients = problem, gradients
        self.reads = [*problem.arrays, gradients.by_output, gradients.statistics, gradients.dots]
        self.writes = [gradients.by_q, gradients.by_k, gradients.by_v]

    def signature(self) -> tuple[Hashable, Sequence[Array]]:
        signature = Signature()
        return signature.of([type(self), self.problem, self.gradients]), signature.arrays

    def reference(self, memory: Memory) -> None:
        reference.backward(self.problem, memory, self.gradients)

    def cpu(self, target: Target) -> list[Kernel]:
        return backward_kernels(target, self.problem, self.gradients)

    def gpu(self, target: GpuTarget) -> list[GpuKernel]:
        if _is_mixed(target, self.problem):
            return gpu_mixed.backward_kernels(target, self.problem, self.gradients)
        return gpu.backward_kernels(target, self.problem, self.gradients)
