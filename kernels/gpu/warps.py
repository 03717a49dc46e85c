"""What a warp does on CUDA's tensor cores, in blocks of 16 x 16.

An operand's block is a fragment of four words a thread, one for each quarter. A left operand has
outer places 0-7 and then 8-15 at the first half of the depths, and then both at the second half.
A right operand has both halves of the depths at 0-7, and then at 8-15, since `mma` takes those
from neighbouring registers.

A block of sums is two `f32[4]`, for columns 0-7 and 8-15. In each, a thread has two neighbours in
a row, and the two that are 8 rows below.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from mokosh.engine.gpu.source import GpuKernel, c_type

from .pointwise import Lanes, read


def local_pool(kernel: GpuKernel, nbytes: int, most_static: int) -> str:
    """Bytes of local memory. Beyond `most_static`, the launch has to ask for them."""
    if nbytes <= most_static:
        return kernel.local(np.uint8, nbytes)
    kernel.dynamic_bytes = nbytes
    kernel.add("DYNAMIC_SHARED(dynamic);")
    return "dynamic"


@dataclass(frozen=True)
class Matrix:
    """A tile in local memory, of float32 or of bfloat16's bits.

    Attributes:
        start: Its address.
        along_depth: Whether its lines, which are `pitch` elements apart, run along the depth.
    """

    start: str
    dtype: np.dtype[Any]
    pitch: int
    along_depth: bool

    def cell(self, outer: str, depth: str) -> str:
        slow, fast = (outer, depth) if self.along_depth else (depth, outer)
        return f"({c_type(self.dtype)} *)({self.start}) + (({slow}) * {self.pitch} + {fast})"

    def load(
        self, kernel: GpuKernel, fragment: str, outer: str, depth: str, *, right: bool = False
    ) -> None:
        """Fill a fragment with bfloat16, from the block that begins at `outer` and `depth`."""
        if self.dtype.itemsize == 2:
            # Each eight threads give the addresses of one word's eight lines.
            further, deeper = _quarter("lane / 8", right)
            outer, depth = f"{outer} + {further} * 8", f"{depth} + {deeper} * 8"
            if self.along_depth:
                kernel.add(f"load_fragment({fragment}, {self.cell(f'{outer} + lane % 8', depth)});")
            else:
                cell = self.cell(outer, f"{depth} + lane % 8")
                kernel.add(f"load_fragment_transposed({fragment}, {cell});")
            return
        with kernel.unrolled("word", 4):
            further, deeper = _quarter("word", right)
            outer += f" + {further} * 8 + lane % 32 / 4"
            cell = self.cell(outer, f"{depth} + {deeper} * 8 + lane % 4 * 2")
            if self.along_depth:
                low, high = read(kernel, cell, self.dtype, 2, "LOCAL")
            else:
                low, high = f"({cell})[0]", f"({cell})[{self.pitch}]"
            kernel.add(f"{fragment}[word] = pack_bf16({low}, {high});")

    def load_tf32(
        self, kernel: GpuKernel, fragment: str, outer: str, depth: str, *, right: bool = False
    ) -> None:
        """As `load`. A block of TF32 is only 8 deep."""
        with kernel.unrolled("word", 4):
            further, deeper = _quarter("word", right)
            outer += f" + {further} * 8 + lane % 32 / 4"
            cell = self.cell(outer, f"{depth} + {deeper} * 4 + lane % 4")
            kernel.add(f"{fragment}[word] = to_tf32(*({cell}));")


def _quarter(word: str, right: bool) -> tuple[str, str]:
    """Which half of the outer places a word has, and which half of the depths."""
    low, high = f"{word} % 2", f"{word} / 2 % 2"
    return (high, low) if right else (low, high)


def multiply_blocks(kernel: GpuKernel, sums: str, left: str, right: str, depth: int = 16) -> None:
    """Add the product of two fragments to a block of sums."""
    for half in (0, 1):
        words = f"{right}[{2 * half}], {right}[{2 * half + 1}]"
        kernel.add(f"mma_16x8x{depth}(({sums})[{half}], {left}, {words});")


@contextmanager
def row_pieces(kernel: GpuKernel, sums: str, lanes: int) -> Iterator[tuple[str, str, Lanes]]:
    """Loops over a thread's share of a block of sums, giving a row, a column and `lanes` sums.

    For pieces of four, neighbouring threads swap pairs, so that they store whole sectors.
    """
    row = "lower * 8 + lane % 32 / 4"
    with kernel.unrolled("lower", 2):
        if lanes < 4:
            with kernel.unrolled("piece", 4 // lanes):
                half, first = f"piece * {lanes} / 2", f"piece * {lanes} % 2"
                values = [f"({sums})[{half}][lower * 2 + {first} + {n}]" for n in range(lanes)]
                yield row, f"{half} * 8 + lane % 4 * 2 + {first}", values
            return
        first_pair, second_pair = [], []
        for n in (0, 1):
            left, right = (f"({sums})[{half}][lower * 2 + {n}]" for half in (0, 1))
            got = kernel.let("f32", f"__shfl_xor_sync(~0U, lane % 2 ? {left} : {right}, 1)")
            first_pair.append(kernel.let("f32", f"lane % 2 ? {got} : {left}"))
            second_pair.append(kernel.let("f32", f"lane % 2 ? {right} : {got}"))
        yield row, "lane % 2 * 8 + lane % 4 / 2 * 4", [*first_pair, *second_pair]


def start_copy(
    kernel: GpuKernel, to: str, source: str, offset: str, nbytes: int, when: str
) -> None:
    """Begin to copy to local memory: zeros, unless `when` holds. One lone bfloat16 is too small
    for `cp.async`, and is copied at once."""
    kernel.add(f"const bool present = {when or 'true'};")
    if nbytes < 4:
        kernel.add(f"*({to}) = present ? {source}[{offset}] : 0;")
    else:
        kernel.add(f"start_copy<{nbytes}>({to}, {source} + (present ? {offset} : 0), present);")
