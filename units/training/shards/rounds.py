"""The master's side of a round: who does which job, merges which shard, and copies from whom.

A round has three phases. Each job leaves its result on its slave. Each slave merges one shard of
all the results. Then each gathers the other shards, and only now does the new state replace the
old. So between two rounds every slave has the whole state, and a death within a round costs that
slave's jobs. If all who have the state die, the rounds since the master's last copy are redone.
"""

import io
import itertools
import logging
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

from mokosh.engine import JobUnit, MokoshError, Slave
from mokosh.engine.workflow.jobs import executor_of

from .cluster import Cluster
from .master_copy import MasterCopy
from .parts import (
    LEARNED,
    WEIGHTS,
    Members,
    Merge,
    dtype_of,
    kind_of,
    length_of,
    merged,
    merged_parts,
)
from .store import Range, Request, Versions, in_batches, shards_of

MOST_SETBACKS = 3  # in a round, before its weights go through the master
MOST_IN_FLIGHT = 2  # messages of weights to or from the master; each takes megabytes of buffers
SPOOL_BYTES = 2**22  # a larger state waits in a file until all of it has come

Job = dict[str, Any]
Answer = dict[str, Any]
Work = Callable[[list[tuple[str, Job]], Collection[Slave] | None], dict[int, tuple[Answer, Any]]]
"""Has jobs done, by given slaves or by any. Gives answers and their slaves, by first step."""

_log = logging.getLogger("mokosh")


@dataclass(eq=False)
class Round:
    """All that it takes to do a round again, from the state before it.

    Attributes:
        jobs: Each with the name of the slave that it is meant for.
        merge: None if nothing is trained.
    """

    jobs: list[tuple[str, Job]]
    merge: Merge | None
    setbacks: int = 0


class _Lost(Exception):
    """No slave that answers has the state, and the master's copy is older."""


class Rounds:
    """Runs the rounds of `unit`, and brings the master's copy up to date when it is used."""

    def __init__(self, unit: JobUnit, work: Work) -> None:
        self.copy = MasterCopy()
        self._unit, self._work = unit, work
        self._count = itertools.count()
        self._versions: dict[str, int] = {}  # of the parts, as the slaves have them
        self._holders: dict[str, set[Slave]] = {}  # who has all of that version
        self._checksums: dict[str, int] = {}  # of the master's copy, when it last equalled that
        self._merged: list[Round] = []  # since then
        self._to_redo: deque[Round] = deque()
        self._may_differ = False  # someone has used the master's copy, and may have changed it
        self._under_way = False
        self._troubled = False  # slaves die faster than they finish rounds
        self._cut_off: set[Slave] = set()  # they answer the master, and not one another

    def lay_out(self, members: Members) -> None:
        """Between two passes: the training stage is another."""
        self.copy.members, self._versions, self._holders = members, {}, {}

    def run(self, round_: Round) -> list[Answer]:
        """Do its jobs and merge them. Gives their answers, in order."""
        if not isinstance(executor_of(self._unit), Cluster):
            return self._through_master(round_)
        self.copy.watch(self._on_use)
        return cast(list[Answer], self._recovering(lambda: self._attempt(round_)))

    def fetch(self) -> None:
        """Bring the master's copy up to date."""
        if self._under_way:  # for a listener, while the master waits: nothing can be redone now
            with suppress(_Lost):
                self._download(wait=False)
        elif self._merged or self._to_redo:
            self._recovering(self._download)

    def release(self) -> None:
        """Bring the master's copy up to date, and leave it to others until the next round."""
        self._on_use()
        self.copy.watch(None)

    @property
    def _cluster(self) -> Cluster:
        return cast(Cluster, executor_of(self._unit))

    def _on_use(self) -> None:
        self.fetch()
        self._may_differ = True

    def _recovering(self, action: Callable[[], object]) -> object:
        self._under_way = True
        try:
            while True:
                try:
                    while self._to_redo:
                        self._attempt(self._to_redo[0])
                        self._to_redo.popleft()
                        self._download()  # or further deaths could undo all that is redone
                    return action()
                except _Lost:
                    self._go_back()
        finally:
            self._under_way = False

    def _go_back(self) -> None:
        _log.warning(
            "no slave is left with the weights, so %d round%s redone from the master's copy",
            len(self._merged),
            " is" if len(self._merged) == 1 else "s are",
        )
        for round_ in reversed(self._merged):
            round_.setbacks += 1
            self._cluster.count_as_redone(len(round_.jobs))
            self._to_redo.appendleft(round_)
        self._merged, self._versions, self._holders = [], {}, {}

    def _attempt(self, round_: Round) -> list[Answer]:
        cluster = self._cluster
        is_cut_off = self._cut_off and self._cut_off <= set(cluster.serving())
        if not (self._troubled or is_cut_off) and (answers := self._among_slaves(round_)):
            return answers
        self._download()
        deaths, answers = cluster.deaths, self._through_master(round_)
        self._troubled = cluster.deaths > deaths
        return answers

    def _through_master(self, round_: Round) -> list[Answer]:
        """The jobs carry the state, and their answers the results."""
        state = {part: self.copy.read(part) for part in self._parts_for(round_)}
        try:
            done = self._work([(name, job | {"parts": state}) for name, job in round_.jobs], None)
        finally:
            if executor_of(self._unit).is_local:  # the jobs were done on these very arrays
                self.copy.restore(state)
        answers = [done[job["first"]][0] for _, job in round_.jobs]
        if round_.merge is not None:
            new = merged(state, [answer.pop("parts") for answer in answers], round_.merge)
            self.copy.write(new, io.BytesIO(b"".join(x.data for x in new.values())))
            self._drop_learned()
        return answers

    def _among_slaves(self, round_: Round) -> list[Answer] | None:
        """None if the round has been set back too often."""
        cluster, oldest = self._cluster, next(self._count)
        self._drop_changed()
        done: dict[int, tuple[Answer, Slave]] = {}
        unexplained = 0  # failures at which every slave answered the master
        try:
            while round_.setbacks < MOST_SETBACKS:
                slaves = self._serving()
                if lost := [x for x in done if round_.merge and done[x][1] not in slaves]:
                    cluster.count_as_redone(len(lost))
                    done = {first: x for first, x in done.items() if first not in lost}
                    round_.setbacks += 1
                    continue
                went_well = self._spread(self._parts_for(round_), slaves)
                if went_well and len(done) < len(round_.jobs):
                    done |= self._do_jobs(round_, done, slaves, oldest)
                    if len(done) < len(round_.jobs) or round_.merge:
                        continue
                if went_well and round_.merge is not None:
                    went_well = self._merge(round_, done, slaves, oldest)
                if went_well:
                    return [done.pop(job["first"])[0] for _, job in round_.jobs]
                if set(slaves) <= set(cluster.serving()):
                    if (unexplained := unexplained + 1) == 2:
                        self._note_cut_off(slaves)
                        return None
                elif all(slave in cluster.serving() for _, slave in done.values()):
                    round_.setbacks += 1  # or else the lost results count for it
            return None
        except _Lost:
            round_.setbacks += 1
            raise
        finally:
            cluster.count_as_redone(len(done))

    def _note_cut_off(self, slaves: Collection[Slave]) -> None:
        self._cut_off = set(slaves)
        _log.warning(
            "the slaves cannot reach one another, so all weights go through the master, which is "
            "slower. Let each connect to %s.",
            ", ".join(map(self._cluster.address, slaves)),
        )

    def _serving(self) -> list[Slave]:
        """At least one."""
        while not (slaves := self._cluster.serving()):
            self._cluster.slaves(self._unit)
        return slaves

    def _parts_for(self, round_: Round) -> list[str]:
        parts = list(self._versions) if self._merged else self.copy.parts()
        return [part for part in parts if round_.merge or kind_of(part) in WEIGHTS]

    def _drop_changed(self) -> None:
        """Forget the slaves' version of each part that has since been changed on the master."""
        if self._may_differ and not self._merged:
            own = self.copy.parts()
            self._versions = {
                part: version
                for part, version in self._versions.items()
                if part in own and self.copy.checksum(part) == self._checksums[part]
            }
        self._may_differ = False

    def _drop_learned(self) -> None:
        self._versions = {x: v for x, v in self._versions.items() if kind_of(x) == "fixed"}

    def _spread(self, parts: Sequence[str], slaves: Sequence[Slave]) -> bool:
        """Give each slave these parts. The master sends only what none has, and that once."""
        held = {
            x: [s for s in slaves if s in self._holders[x]] for x in parts if x in self._versions
        }
        new = {part: next(self._count) for part in parts if not held.get(part)}
        if self._merged and any(kind_of(part) != "fixed" for part in new):
            raise _Lost
        if new:
            shards = dict(zip(slaves, shards_of(new, len(slaves)), strict=True))
            if not (self._upload(shards) and self._all_gather(shards)):
                return False
            self._checksums |= {part: self.copy.checksum(part) for part in new}
            self._take(new, slaves)
        sources = defaultdict[Slave, dict[Slave, list[Range]]](lambda: defaultdict(list))
        for part in held.keys() - new.keys():
            if lacking := [slave for slave in slaves if slave not in self._holders[part]]:
                shares = shards_of({part: self._versions[part]}, len(held[part]))
                for slave in lacking:
                    for holder, ranges in zip(held[part], shares, strict=True):
                        sources[slave][holder] += ranges
        if sources and not self._gather(sources, slaves):
            return False
        for part in parts:
            self._holders[part] |= set(slaves)
        return True

    def _do_jobs(
        self, round_: Round, done: Collection[int], slaves: Sequence[Slave], oldest: int
    ) -> dict[int, tuple[Answer, Slave]]:
        state = {part: self._versions[part] for part in self._parts_for(round_)}
        common = {"state": state, "forget": (oldest, self._versions)}
        jobs = [
            (name, job | common | {"version": next(self._count)})
            for name, job in round_.jobs
            if job["first"] not in done
        ]
        return self._work(jobs, slaves)

    def _merge(
        self,
        round_: Round,
        done: Mapping[int, tuple[Answer, Slave]],
        slaves: Sequence[Slave],
        oldest: int,
    ) -> bool:
        assert round_.merge is not None
        learned = [part for part in self.copy.members if kind_of(part) in LEARNED]
        new = dict.fromkeys(merged_parts(learned, round_.merge), next(self._count))
        shards = dict(zip(slaves, shards_of(new, len(slaves)), strict=True))
        results = [done[job["first"]] for _, job in round_.jobs]
        request = {
            "do": "merge",
            "state": self._versions,
            "forget": (oldest, self._versions),
            "results": [(self._cluster.address(x), answer["version"]) for answer, x in results],
            "numbers": tuple(round_.merge),
        }
        requests = {slave: request | {"shard": shard} for slave, shard in shards.items()}
        if self._cluster.ask(self._unit, requests) is None or not self._all_gather(shards):
            return False
        self._drop_learned()
        self._take(new, slaves)
        self._merged.append(round_)
        return True

    def _take(self, versions: Versions, holders: Collection[Slave]) -> None:
        self._versions = {**self._versions, **versions}
        self._holders |= {part: set(holders) for part in versions}

    def _all_gather(self, shards: Mapping[Slave, list[Range]]) -> bool:
        sources = {slave: {x: shards[x] for x in shards if x is not slave} for slave in shards}
        return len(shards) == 1 or self._gather(sources, shards)

    def _gather(
        self, sources: Mapping[Slave, Mapping[Slave, list[Range]]], peers: Collection[Slave]
    ) -> bool:
        address = self._cluster.address
        requests = {
            slave: {"do": "gather", "sources": {address(x): ranges for x, ranges in own.items()}}
            for slave, own in sources.items()
        }
        return self._cluster.ask(self._unit, requests, peers) is not None

    def _upload(self, shards: Mapping[Slave, list[Range]]) -> bool:
        for wave in _waves(shards):
            requests: dict[Slave, Request] = {}
            for slave, ranges in wave.items():
                data = [self.copy.read(*where[1:]) for where in ranges]
                requests[slave] = {"do": "write", "ranges": ranges, "data": data}
            if self._cluster.ask(self._unit, requests) is None:
                return False
        return True

    def _download(self, *, wait: bool = True) -> None:
        """The master's copy is all that a loss can go back to, so it is never half replaced."""
        versions = {x: version for x, version in self._versions.items() if kind_of(x) != "fixed"}
        while self._merged:
            serving = self._serving() if wait else self._cluster.serving()
            slaves = [x for x in serving if all(x in self._holders[y] for y in versions)]
            if not slaves:
                raise _Lost
            try:
                with tempfile.SpooledTemporaryFile(SPOOL_BYTES) as spool:
                    if self._download_to(spool, versions, slaves):
                        spool.seek(0)
                        self.copy.write(versions, spool)
                        self._checksums |= {part: self.copy.checksum(part) for part in versions}
                        self._merged = []
                    elif set(slaves) <= set(self._cluster.serving()):
                        for part in versions:  # so that this cannot go on for ever
                            self._holders[part].discard(slaves[0])
            except OSError as error:
                raise MokoshError(
                    f"cannot hold the slaves' weights in {tempfile.gettempdir()}: "
                    f"{error.strerror}. Set TMPDIR to a folder with more room."
                ) from error

    def _download_to(self, file: Any, versions: Versions, slaves: Sequence[Slave]) -> bool:
        sizes = (length_of(part) * dtype_of(part).itemsize for part in versions)
        offsets = dict(zip(versions, itertools.accumulate(sizes, initial=0), strict=False))
        for wave in _waves(dict(zip(slaves, shards_of(versions, len(slaves)), strict=True))):
            requests = {slave: {"do": "read", "ranges": ranges} for slave, ranges in wave.items()}
            if (replies := self._cluster.ask(self._unit, requests)) is None:
                return False
            for slave, ranges in wave.items():
                for (_, part, start, _), data in zip(ranges, replies[slave], strict=True):
                    file.seek(offsets[part] + start * dtype_of(part).itemsize)
                    file.write(data)
        return True


def _waves(shards: Mapping[Slave, list[Range]]) -> Iterator[dict[Slave, list[Range]]]:
    """Messages for a few slaves at a time, until their shards are covered."""
    for row in itertools.zip_longest(*map(in_batches, shards.values())):
        messages = [(slave, batch) for slave, batch in zip(shards, row, strict=True) if batch]
        for start in range(0, len(messages), MOST_IN_FLIGHT):
            yield dict(messages[start : start + MOST_IN_FLIGHT])
