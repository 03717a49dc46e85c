"""Chooses the form of a matrix product."""

from mokosh.engine.cpu.ir import Kernel
from mokosh.engine.cpu.target import Target
from mokosh.engine.graph.recording import result

from ..ir.expr import Formula, core
from ..products.geometry import Product
from . import blas, mixed, outer, prepacked, turned
from .dots import dots_cycles, dots_kernels
from .nest import nest_kernels
from .tiled import TiledProduct


def matmul_kernels(target: Target, product: Product, formula: Formula) -> list[Kernel]:
    """Kernels for `product` as the core of `formula`."""
    form = best_form(target, product, formula)
    return form.kernels() if isinstance(form, TiledProduct) else form


def best_form(target: Target, product: Product, formula: Formula) -> TiledProduct | list[Kernel]:
    """The plain tiled product, with its kernels yet to be written; or those of a better way."""
    # A tile would use one lane of each vector, or transpose a matrix to read it once.
    if product.n == 1 or (product.m == 1 and product.flips[1]):
        domain, reduction = product.as_reduction()
        return nest_kernels("matvec", target, domain, formula, reduction)
    tiled = TiledProduct(target, product, formula)
    steady = prepacked.suits(product)
    packing = 0 if steady else product.n * product.depth  # about a cycle to transpose an element
    if not product.fixed_order and dots_cycles(target, product) < 0.6 * (tiled.work + packing):
        return dots_kernels(target, product, formula)
    waits_for_b = tiled.streams and product.m <= 24  # and B would arrive no sooner for packing
    if mixed.suits(target, product) and not (tiled.symmetric or waits_for_b):
        return mixed.MixedProduct(target, product, formula).kernels()
    if blas.suits(target, product) and not tiled.symmetric:
        return blas.blas_kernels(target, product, formula)
    if steady:
        return prepacked.PrepackedProduct(target, product, formula).kernels()
    if turned.suits(target, product):
        sums = result((product.n, product.m), product.a.dtype)
        first = TiledProduct(target, turned.turned(product), [(sums, core(sums.dtype))])
        return [*first.kernels(), turned.turn_back(target, sums, formula)]
    if outer.suits(product):
        return outer.outer_kernels(
            target, product, formula, (tiled.height, tiled.width), tiled.cuts
        )
    return tiled
