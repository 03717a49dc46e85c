"""Runs a pass as rounds of jobs for slaves."""

import math
import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import numpy as np

from mokosh.engine import InputError, JobUnit, Slave
from mokosh.engine.graph.array import Host
from mokosh.engine.integers import ceil_div
from mokosh.engine.runs.files import State, under
from mokosh.engine.workflow.jobs import JobPolicy, executor_of

from ..monitors.base import TrainerView
from ..solvers.base import SolverPosition
from .best_weights import assign, copied
from .lookback import ON_SLAVES
from .metrics import added
from .passes import LocalPass, Outcome, Pass, Stopwatch, require_finite_loss
from .shards.cluster import Cluster
from .shards.parts import (
    LEARNED,
    OUTER,
    Members,
    Merge,
    cut_up,
    kind_of,
    members_of,
    starting_point,
)
from .shards.rounds import Answer, Job, Round, Rounds
from .shards.store import Store
from .sharing import Sharing, kept_momentum, lr_factor, outer_settings
from .stage import Stage, Stages

JOB_SECONDS = (0.75, 30.0)  # the least and the most
OVER_HANDLING = 10  # between those, a job takes this many times as long as a round's handling
LEAST_ROUNDS = 40  # in a run: with fewer merges it learns less from its samples
FIRST_STEPS = 8  # before any slave's speed is known
FIXED_STEPS = 50  # where time may play no part


class DistributedPass(JobUnit):
    """Each run is one round: every slave takes some batches, from the same weights.

    A job is a `LocalPass.run_on`, from a version of the state that its slave holds. The answer has
    the figures, and what the job has learned stays there for `Rounds` to have merged.

    Attributes:
        done: How many of the pass's samples are. `sums` and `first_bad` are their Outcome.
        ended: The pass's last round is done.
        rounds: How many rounds of training have been merged, in all passes.
        ahead: The next jobs begin so many of the outer solver's velocities ahead of the weights.
        damped: The outer momentum allows for the solvers' own, unless the run began without that.
        waiting: The jobs of this round that no slave has yet, each with whom it is meant for.
        store: On a slave, its share of the state.
    """

    kind = "distributed"
    state_names = ("ended", "done", "sums", "first_bad", "rounds", "ahead")
    store: Store

    def __init__(
        self, trainer: TrainerView, stages: Stages, local: LocalPass, stopwatch: Stopwatch
    ) -> None:
        super().__init__(name="share")
        self._trainer, self._stages = trainer, stages
        self._local, self._stopwatch = local, stopwatch
        self.ended = False
        self.done = self.first_bad = self.rounds = 0
        self.sums: dict[str, Any] = {}
        self.waiting: list[tuple[str, Job]] = []
        self.ahead, self.damped = 0.0, True
        self._answers: dict[int, Answer] = {}  # by the job's first step
        self._rounds = Rounds(self, self._work)
        self._members: dict[Stage, Members] = {}
        self._layout_epoch = 1  # its training stage lays the state out, for other passes too
        self._order: Host | None = None
        self._handlings = deque[float](maxlen=3)  # the last rounds' seconds outside their jobs

    def begin(self, current: Pass) -> None:
        if self._trainer.loader.is_stream:
            raise InputError("slaves need samples by index, which a stream of batches cannot give.")
        if self._trainer.loader.continues_by is not None:
            raise InputError(
                "slaves cannot share stateful windows, as each batch needs the state that the one "
                "before has left. Train in one process."
            )
        self.done, self.first_bad, self.sums, self.ended = 0, 0, {}, False
        self.go_on(current)

    def go_on(self, current: Pass) -> None:
        self._pass, self._order = current, None

    def so_far(self, current: Pass) -> Outcome:
        return Outcome(self.sums, self.first_bad)

    def finish(self, current: Pass) -> Mapping[str, Any]:
        self._rounds.release()
        return self.sums

    def run(self) -> None:
        stage, executor = self._pass.stage, executor_of(self)
        sharing: Sharing = executor.options or Sharing()
        if self._order is None:
            self._order = stage.feed.next_order().astype(np.int32)
        if stage.setup.groups:
            self._layout_epoch = stage.epoch
        if (members := self._members_at(self._layout_epoch)) is not self._rounds.copy.members:
            self._rounds.lay_out(members)
        self._stopwatch.stop()  # waiting for slaves is no part of an epoch's time
        slaves = executor.slaves(self)
        self._stopwatch.start()
        start = self._starting_point()
        jobs = self._cut(self._order, start, slaves, sharing)
        counts = [len(job["indices"]) for _, job in jobs]
        merge = self._merge_for(counts, sharing) if stage.setup.groups else None
        started = time.perf_counter()
        try:
            answers = self._rounds.run(Round(jobs, merge))
        finally:
            if executor.is_local:  # the jobs were done on this very stage
                self._go_to(stage, start)
        self._take_in([(job, x) for (_, job), x in zip(jobs, answers, strict=True)], merge)
        self.ended = self.done == len(self._order)
        if merge is not None:  # a round with a fault in it must not count for long
            longest = max(answer["seconds"] for answer in answers)
            self._handlings.append(time.perf_counter() - started - longest)

    def make_job(self, slave: Slave) -> Any:
        if not self.waiting:
            return None
        own = next((at for at, (name, _) in enumerate(self.waiting) if name == slave.name), 0)
        return self.waiting.pop(own)[1]

    def do_job(self, job: Any) -> Any:
        start, started = job["start"], time.perf_counter()
        stage = self._stages.at(start["mode"], start["epoch"])
        if "parts" in job:
            state = job["parts"]
        else:
            self.store.forget(*job["forget"])
            state = self.store.get(job["state"])
        members = self._members_at(start["layout"])
        ahead = start["ahead"] if stage.setup.groups else 0
        begun = {part: starting_point(state, part, ahead) for part in members if part in state}
        for part, values in begun.items():
            assign(members[part], dict(cut_up(values, members[part])))
        self._go_to(stage, start, job["stride"])
        for solver in stage.setup.solvers:
            solver.lr *= job["lr_factor"]
        own = Pass(stage, start["epoch"], start["dataset"])
        outcome, notes = self._local.run_on(own, job["indices"], job["first"])
        answer = {**outcome._asdict(), "notes": notes}
        if stage.setup.groups:
            result = _learned(members, begun)
            if "parts" in job:
                answer["parts"] = result
            else:
                self.store.put(job["version"], result)
                answer["version"] = job["version"]
        return answer | {"seconds": time.perf_counter() - started}

    def merge_job(self, job: Any, answer: Any) -> None:
        self._answers[job["first"]] = answer

    def job_size(self, job: Any) -> float:
        return len(job["indices"])

    def job_policy(self) -> JobPolicy:
        """It is saved between rounds."""
        return JobPolicy(kind=f"{self.path} {self._pass.stage.name}", can_pause=False)

    def before_snapshot(self) -> None:
        self._rounds.fetch()

    def state(self) -> State:
        self._rounds.fetch()
        state = super().state() | ({"damped": self.damped} if self.rounds else {})
        return state | {
            f"{kind}:{key}": values.copy() if values.flags.writeable else values
            for kind, arrays in self._rounds.copy.outer.items()
            for key, values in arrays.items()
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        """An earlier state has no `ahead`: all of that is in its leads. Nor has it `damped`."""
        self._rounds.release()
        super().load_state({"ahead": 0.0, **state})
        self.damped = state.get("damped", not self.rounds)
        self._rounds.copy.outer = {kind: copied(under(state, f"{kind}:")) for kind in OUTER}

    def _members_at(self, epoch: int) -> Members:
        if (stage := self._stages.at("train", epoch)) not in self._members:
            self._members[stage] = members_of(self._trainer.layers, stage)
        return self._members[stage]

    def _work(
        self, jobs: list[tuple[str, Job]], slaves: Collection[Slave] | None
    ) -> dict[int, tuple[Answer, Any]]:
        self.waiting, doers = list(jobs), {}
        if slaves is None:
            executor_of(self).work(self)
        else:
            done = cast(Cluster, executor_of(self)).work_among(self, slaves)
            doers = {job["first"]: slave for job, slave in done}
        answers, self._answers = self._answers, {}
        return {first: (answer, doers.get(first)) for first, answer in answers.items()}

    def _starting_point(self) -> dict[str, Any]:
        """All that a job depends on beside the state, so that it does not matter who does it."""
        stage = self._pass.stage
        return {
            "mode": self._pass.mode,
            "epoch": stage.epoch,
            "dataset": self._pass.dataset,
            "feed": (stage.feed.step, stage.feed.epoch),
            "layout": self._layout_epoch,
            "ahead": self.ahead,
            "solvers": [list(solver.schedule_position()) for solver in stage.setup.solvers],
        }

    def _go_to(self, stage: Stage, start: Mapping[str, Any], stride: float = 1) -> None:
        for solver, position in zip(stage.setup.solvers, start["solvers"], strict=True):
            solver.seek_schedule(SolverPosition(*position), stride)
        stage.feed.seek(*start["feed"])

    def _cut(
        self, order: Host, start: Mapping[str, Any], slaves: list[Slave], sharing: Sharing
    ) -> list[tuple[str, Job]]:
        """The rest of the pass is to be rounds of one size, and this gives the first's jobs."""
        size = self._pass.stage.feed.batch_size
        left, done = ceil_div(len(order) - self.done, size), self.done // size
        takers = [Slave("")] * sharing.shards if sharing.deterministic else slaves
        total = ceil_div(left, ceil_div(left, len(takers) * self._steps_each(takers, sharing)))
        even = sharing.sync_steps is not None and self._pass.mode == "train"
        powers = np.cumsum([0, *(1 if even else slave.power for slave in takers)])
        edges = (done + np.rint(powers * (total / powers[-1])).astype(int)).tolist()
        common = {"start": start, "lr_factor": lr_factor(sharing, min(total, len(takers)))}
        jobs = []
        for slave, first, stop in zip(takers, edges, edges[1:], strict=False):
            if stop > first:
                indices, stride = order[first * size : stop * size], total / (stop - first)
                job = {"first": first, "indices": indices, "stride": stride, **common}
                jobs.append((slave.name, job))
        return jobs

    def _steps_each(self, takers: list[Slave], sharing: Sharing) -> int:
        training = self._pass.mode == "train"
        if training and sharing.sync_steps is not None:
            return sharing.sync_steps
        steps: float = FIXED_STEPS if sharing.deterministic or not training else FIRST_STEPS
        kind = self.job_policy().kind
        if speeds := [speed for slave in takers if (speed := slave.speed(kind))]:
            seconds = np.clip(OVER_HANDLING * min(self._handlings, default=0), *JOB_SECONDS)
            steps = seconds * float(np.mean(speeds)) / self._pass.stage.feed.batch_size
        if training and len(takers) > 1:
            steps = min(steps, self._trainer.total_steps / (LEAST_ROUNDS * len(takers)))
        return max(1, math.floor(steps))

    def _merge_for(self, counts: Sequence[int], sharing: Sharing) -> Merge:
        """The first rounds' changes are by far the largest, and must not carry on."""
        shares = [count / sum(counts) for count in counts]
        stage = self._pass.stage
        steps = sum(counts) / (len(counts) * stage.feed.batch_size)
        kept = kept_momentum(stage.setup.solvers, steps) if self.damped else 0
        rate, momentum = outer_settings(sharing, shares, kept)
        momentum = min(momentum, self.rounds / (self.rounds + 1))
        return Merge(shares, self.ahead, rate, momentum, carries_on=self.rounds > 0)

    def _take_in(self, pairs: Sequence[tuple[Job, Answer]], merge: Merge | None) -> None:
        stage = self._pass.stage
        for job, answer in pairs:
            if answer["first_bad"] and not self.first_bad:
                self.first_bad = job["first"] + answer["first_bad"]
            self.sums = added(self.sums, answer["sums"])
        outcome, best = self.so_far(self._pass), self._trainer.best_epoch
        require_finite_loss(self._pass, outcome, best, lambda _: ON_SLAVES)
        counts = [len(job["indices"]) for job, _ in pairs]
        steps = [ceil_div(count, stage.feed.batch_size) for count in counts]
        if merge is not None:
            self.rounds, self.ahead = self.rounds + 1, merge.rate * merge.momentum
            # The moments are the mean of so many updates each; the schedule has moved by all.
            updates = round(float(np.dot(merge.shares, steps)))
            for solver in stage.setup.solvers:
                old = solver.schedule_position()
                lead = old.lead + sum(steps) - updates
                solver.seek_schedule(old._replace(step=old.step + updates, lead=lead))
        self._replay_steps(pairs, sum(steps))
        self.done += sum(counts)

    def _replay_steps(self, pairs: Sequence[tuple[Job, Answer]], count: int) -> None:
        """Move the feed over the round's `count` steps, calling the hooks that were due at each."""
        stage = self._pass.stage
        before = stage.feed.step
        pass_began = before - pairs[0][0]["first"]
        for _, answer in pairs:
            notes = [
                (hooks, note)
                for hooks, own in zip(stage.hooks, answer["notes"], strict=True)
                for note in own
            ]
            for hooks, note in sorted(notes, key=lambda pair: (pair[1][0], pair[0].is_after)):
                stage.feed.seek(pass_began + note[0] + hooks.is_after)
                hooks.replay(note)
        stage.feed.seek(before + count)


def _learned(members: Members, begun: Mapping[str, Host]) -> dict[str, Host]:
    """A job's result: the trained weights' change, and the buffers and moments as they are."""
    result = {}
    for part, arrays in members.items():
        if kind_of(part) in LEARNED:
            result[part] = np.concatenate([x.map_read().ravel() for x in arrays.values()])
        if kind_of(part) == "trained":
            result[part] -= begun[part]
    return result
