"""The edges of a graph of launches: each waits only for those whose memory it shares."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Footprint(NamedTuple):
    """The addresses that a launch only reads, and those that it may write.

    Launches with the same `exclusive`, unless that is None, must not overlap either.
    """

    reads: Sequence[range]
    writes: Sequence[range]
    exclusive: str | None = None


def dependencies(footprints: Sequence[Footprint | None]) -> list[list[int]]:
    """For each launch, the earlier ones that it waits for. None stands for all of memory.

    An edge that others imply is left out, so that a chain stays one: drivers start those fastest.
    """
    spans = {span for x in footprints if x for span in (*x.reads, *x.writes)}
    bounds = sorted({end for span in spans for end in (span.start, span.stop)})
    cells = {x: range(bisect_left(bounds, x.start), bisect_left(bounds, x.stop)) for x in spans}
    # Sets of launches are the bits of an int.
    writer, readers = defaultdict[Hashable, int](int), defaultdict[Hashable, int](int)
    ancestors: list[int] = []
    edges = []
    for at, footprint in enumerate(footprints):
        read: list[Hashable] = ["everything"]
        written: list[Hashable] = []
        if footprint is None:
            read, written = written, read
        else:
            read += [cell for span in footprint.reads for cell in cells[span]]
            written += [cell for span in footprint.writes for cell in cells[span]]
            if footprint.exclusive is not None:
                written.append((footprint.exclusive,))
        needed = 0
        for cell in read:
            needed |= writer[cell]
        for cell in written:
            needed |= writer[cell] | readers[cell]
        for cell in read:
            readers[cell] |= 1 << at
        for cell in written:
            writer[cell], readers[cell] = 1 << at, 0
        direct, behind = [], 0
        while needed & ~behind:
            direct.append(latest := (needed & ~behind).bit_length() - 1)
            behind |= ancestors[latest] | 1 << latest
        ancestors.append(behind)
        edges.append(direct)
    return edges
