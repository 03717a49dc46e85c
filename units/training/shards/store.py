"""What a slave holds of the state, and what it does with that when asked."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from mokosh.engine.graph.array import Host

from .parts import OUTER, Merge, Parts, dtype_of, kind_of, length_of, merged, twin

MESSAGE_BYTES = 2**20  # so that a transfer takes little memory, and a stalled one is soon noticed

Versions = Mapping[str, int]
"""A version of each of some parts. The master counts them up, and never reuses one."""
Range = tuple[int, str, int, int]
"""A version, a part, and the start and the stop of some of its elements."""
Request = dict[str, Any]
"""Under "do", the name of a Store's method, and its arguments as plain values."""
AskPeer = Callable[[str, Request], Awaitable[Sequence[Any]]]
"""Sends a request to the slave at an address. It raises OSError if no answer comes."""


class Missing(LookupError):
    """A Store is asked for what it does not have."""


class Store:
    """Versions of parts. Once one is whole, it never changes.

    Args:
        address: That by which others name this slave.
    """

    def __init__(self, address: str, ask_peer: AskPeer) -> None:
        self._address, self._ask_peer = address, ask_peer
        self._arrays: dict[tuple[int, str], Host] = {}

    def get(self, versions: Versions) -> Parts:
        return {part: self._held(version, part) for part, version in versions.items()}

    def put(self, version: int, parts: Mapping[str, Host]) -> None:
        self._arrays.update({(version, part): values for part, values in parts.items()})

    def forget(self, before: int, but: Versions) -> None:
        """Drop old versions. This does no harm if it comes late, as newer ones are spared."""
        for version, part in list(self._arrays):
            if version < before and but.get(part) != version:
                self._arrays.pop((version, part), None)

    async def serve(self, request: Mapping[str, Any]) -> Sequence[Host]:
        """Do what the master or a peer asks. Only "read" gives anything: each range's values."""
        match request["do"]:
            case "read":
                return [self._view(*where) for where in request["ranges"]]
            case "write":
                for where, data in zip(request["ranges"], request["data"], strict=True):
                    self._room(*where)[:] = np.frombuffer(data, dtype_of(where[1]))
            case "merge":
                self.forget(*request["forget"])
                await self._merge(*(request[x] for x in ("state", "results", "numbers", "shard")))
            case "gather":
                sources = request["sources"].items()
                await asyncio.gather(*(self._copy(at, own, self._room) for at, own in sources))
        return []

    async def _merge(
        self,
        state: Versions,
        results: Sequence[tuple[str, int]],
        numbers: Sequence[Any],
        shard: Sequence[Range],
    ) -> None:
        """Make the new version's `shard`. A result is its holder's address, and its version."""
        spans = {part: (start, stop) for _, part, start, stop in shard}
        learned = [part for part in spans if kind_of(part) not in OUTER]
        pieces: dict[tuple[int, str], Host] = {}
        sources = defaultdict[str, list[Range]](list)
        for address, version in results:
            for part in learned:
                start, stop = spans[part]
                if address == self._address:
                    pieces[version, part] = self._view(version, part, start, stop)
                else:
                    pieces[version, part] = np.empty(stop - start, dtype_of(part))
                    sources[address].append((version, part, start, stop))

        def room(version: int, part: str, start: int, stop: int) -> Host:
            return pieces[version, part][start - spans[part][0] : stop - spans[part][0]]

        await asyncio.gather(*(self._copy(*x, room) for x in sources.items()))
        old = {
            part: values[slice(*spans[twin(part, "trained")])]
            for part, values in self.get(state).items()
            if kind_of(part) in ("trained", *OUTER)
        }
        each = [{part: pieces[version, part] for part in learned} for _, version in results]
        new = await asyncio.to_thread(merged, old, each, Merge(*numbers))
        for where in shard:
            self._room(*where)[:] = new[where[1]]

    async def _copy(self, address: str, ranges: Iterable[Range], room: Callable[..., Host]) -> None:
        for batch in in_batches(ranges):
            reply = await self._ask_peer(address, {"do": "read", "ranges": batch})
            for where, data in zip(batch, reply, strict=True):
                room(*where)[:] = np.frombuffer(data, dtype_of(where[1]))

    def _held(self, version: int, part: str) -> Host:
        if (values := self._arrays.get((version, part))) is None:
            raise Missing(f"{self._address} has no version {version} of {part}")
        return values

    def _view(self, version: int, part: str, start: int, stop: int) -> Host:
        return self._held(version, part)[start:stop]

    def _room(self, version: int, part: str, start: int, stop: int) -> Host:
        if (values := self._arrays.get((version, part))) is None:
            values = self._arrays[version, part] = np.empty(length_of(part), dtype_of(part))
        return values[start:stop]


def shards_of(versions: Versions, count: int) -> list[list[Range]]:
    """So many shards. Each has a range of every part, which may be empty."""
    shards: list[list[Range]] = [[] for _ in range(count)]
    for part, version in versions.items():
        edges = [length_of(part) * number // count for number in range(count + 1)]
        for shard, (start, stop) in zip(shards, pairwise(edges), strict=True):
            shard.append((version, part, start, stop))
    return shards


def in_batches(ranges: Iterable[Range]) -> Iterator[list[Range]]:
    """The same elements, as lists of ranges that each fill a message."""
    batch, free = list[Range](), MESSAGE_BYTES
    for version, part, start, stop in ranges:
        size = dtype_of(part).itemsize
        while start < stop:
            end = min(stop, start + max(1, free // size))
            batch.append((version, part, start, end))
            free, start = free - (end - start) * size, end
            if free <= 0:
                yield batch
                batch, free = [], MESSAGE_BYTES
    if batch:
        yield batch
