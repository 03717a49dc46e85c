"""Hands jobs to Dask's workers, and sees that each is merged once whatever becomes of them."""

import itertools
import logging
import queue
import statistics
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

from mokosh.engine import JobUnit, MokoshError, Slave
from mokosh.engine.workflow.jobs import packed
from mokosh.engine.workflow.run import run_of
from mokosh.units.training.shards.cluster import Cluster
from mokosh.units.training.shards.store import Request
from mokosh.units.training.sharing import Sharing

from .messages import Messenger, Reply
from .slave_processes import SlaveProcesses
from .tasks import Call, Wire, do_job, from_wire, set_up, to_wire, with_log

POLL_SECONDS = 3.0  # the scheduler is asked for its workers so often, and whenever it has news
IDLE_SECONDS = 0.25  # with no event, signals and deadlines are looked at so often
GATHER_SECONDS = 30  # how long the first slave waits for the others that were started
LEAST_TIMEOUT, TIMEOUT_FACTOR = 30.0, 10  # unless told: this, or so many times what is expected
UNKNOWN_TIMEOUT = 3600.0  # before anything is known of a unit's jobs
PING_SECONDS = 1.0  # a slave that keeps the master waiting is asked so often whether it is there

_log = logging.getLogger("mokosh")


@dataclass(eq=False)
class _Job:
    number: int
    value: Any
    wire: Wire
    settled: bool = False  # answered, or taken back
    taken_back: bool = False
    answer: Any = None
    slave: Slave | None = None  # whose answer it is


@dataclass(eq=False)
class _Worker:
    """A worker. `busy` lasts until it answers, even if its job has gone to another."""

    address: str
    slave: Slave
    joined: bool = False
    busy: bool = True
    job: _Job | None = None
    sent_at: float = 0.0
    device: str = ""
    jobs: int = 0
    futures: list[Any] = field(default_factory=list)
    silent: bool = False  # it has kept the master waiting, and has answered no ping since
    ping: Future[Reply] | None = None  # that is under way
    pinged_at: float = 0.0

    @property
    def serving(self) -> bool:
        return self.joined and not self.silent


class DaskExecutor(Cluster):
    """Decides which worker gets which job, so that deadlines and retries are ours, not Dask's.

    Args:
        setup: For `tasks.set_up`.
        processes: The slaves that the master has started itself.
        timeout: For a job, in seconds; None works one out from its size.
        wanted: How many slaves to wait for, before the first job.
        on_log: Is given a slave's name, and each entry of its log.
    """

    def __init__(
        self,
        client: Any,
        messenger: Messenger,
        setup: Mapping[str, Any],
        processes: SlaveProcesses,
        sharing: Sharing,
        timeout: float | None,
        wanted: int | None,
        on_log: Callable[[str, Mapping[str, Any]], None],
    ) -> None:
        super().__init__(sharing)
        self._client, self._setup, self._processes = client, setup, processes
        self._timeout, self._wanted, self._on_log = timeout, wanted, on_log
        self._messenger, self._timeout_scale = messenger, 1.0
        self._in_order = sharing.deterministic
        self._workers: dict[str, _Worker] = {}
        self._addresses = WeakKeyDictionary[Slave, str]()
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lost: deque[_Job] = deque()  # by their slaves, and not yet dropped
        self._gone: deque[_Worker] = deque(maxlen=20)
        self._first_joined: float | None = None
        self._gathered = self._said_waiting = False
        self._closed, self._news = threading.Event(), threading.Event()
        self._counts = {"jobs": 0, "redone": 0, "joined": 0, "lost": 0}
        client.subscribe_topic("all", self._on_scheduler_event)
        threading.Thread(target=self._watch, daemon=True).start()

    def results(self) -> dict[str, Any]:
        return {"cluster": dict(self._counts)}

    def roster(self) -> list[dict[str, Any]]:
        def line(worker: _Worker, state: str) -> dict[str, Any]:
            facts = {"name": worker.slave.name, "state": state, "device": worker.device}
            return facts | {"power": worker.slave.power, "jobs": worker.jobs}

        serving = (worker for worker in self._workers.values() if worker.joined)
        lines = [line(worker, "working" if worker.busy else "idle") for worker in serving]
        return lines + [line(worker, "gone") for worker in self._gone]

    def close(self) -> None:
        self._closed.set()
        self._news.set()
        for worker in self._workers.values():
            if worker.ping is not None:
                worker.ping.cancel()

    def slaves(self, unit: JobUnit) -> list[Slave]:
        while not (free := self._free(unit)):
            self._wait(unit)
        return [worker.slave for worker in free]

    def serving(self) -> list[Slave]:
        if self._closed.is_set():
            raise MokoshError("the latest weights were on the slaves, and the run has left them.")
        return [worker.slave for worker in self._workers.values() if worker.serving]

    def address(self, slave: Slave) -> str:
        return self._addresses[slave]

    @property
    def deaths(self) -> int:
        return self._counts["lost"]

    def count_as_redone(self, jobs: int) -> None:
        self._counts["jobs"] -= jobs
        self._counts["redone"] += jobs

    def work(self, unit: JobUnit) -> None:
        for _ in self._merged_jobs(unit, None):
            pass

    def work_among(self, unit: JobUnit, slaves: Collection[Slave]) -> list[tuple[Any, Slave]]:
        return [(x.value, cast(Slave, x.slave)) for x in self._merged_jobs(unit, set(slaves))]

    def ask(
        self, unit: JobUnit, requests: Mapping[Slave, Request], peers: Collection[Slave] = ()
    ) -> dict[Slave, Sequence[Any]] | None:
        """There is no deadline, as a shard may be of any size: all must only go on answering."""
        slaves = {*requests, *peers}
        workers = [x for x in self._workers.values() if x.slave in slaves and x.serving]
        if len(workers) < len(slaves):
            return None
        replies: dict[Slave, Reply] = {}
        futures = [
            self._tell(self.address(slave), unit.path, request, partial(replies.__setitem__, slave))
            for slave, request in requests.items()
        ]
        started = time.monotonic()
        try:
            while len(replies) < len(requests) and all("data" in x for x in replies.values()):
                self._take_events(unit)
                if not all(worker.serving for worker in workers):
                    return None
                for worker in workers:
                    if time.monotonic() - max(started, worker.pinged_at) > PING_SECONDS:
                        self._ping(worker)
        finally:
            for future in futures:
                future.cancel()
        for slave, reply in replies.items():
            if "traceback" in reply:
                raise MokoshError(f"slave {slave.name} failed:\n{reply['traceback']}")
        if all("data" in reply for reply in replies.values()):
            return {slave: reply["data"] for slave, reply in replies.items()}
        _log.debug("a transfer has failed: %s", [x.get("failure") for x in replies.values()])
        for worker in workers:
            self._ping(worker)
        while any(worker.ping is not None and worker.serving for worker in workers):
            self._take_events(unit)
        return None

    def _merged_jobs(self, unit: JobUnit, among: Collection[Slave] | None) -> Iterator[_Job]:
        """Make, do and merge the unit's jobs, by any slaves or only some."""
        run, numbers = run_of(unit), itertools.count()
        open_jobs, again = deque[_Job](), deque[_Job]()
        try:
            while True:
                yield from self._merge(unit, open_jobs, self._in_order and among is None)
                self._drop(unit, open_jobs, again)
                policy = unit.job_policy()
                pausing = policy.can_pause and run.must_save_or_stop()
                if pausing and (policy.saves_in_flight or not open_jobs):
                    run.save_or_stop_if_due()
                    pausing = False
                exhausted, free = False, self._free(unit)
                if among is not None:
                    able = (x for x in self._workers.values() if x.job or x in free)
                    if free and not any(worker.slave in among for worker in able):
                        return
                    free = [worker for worker in free if worker.slave in among]
                for worker in free:
                    if again:
                        self._send(unit, worker, again.popleft())
                    elif not pausing:
                        slave = Slave("") if self._in_order else worker.slave
                        if exhausted := (value := unit.make_job(slave)) is None:
                            break
                        open_jobs.append(
                            _Job(next(numbers), value, to_wire(packed(unit, "job", value)))
                        )
                        self._send(unit, worker, open_jobs[-1])
                if exhausted and not open_jobs:
                    return
                self._wait(unit)
        finally:
            for job in open_jobs:
                job.settled = True

    def _merge(self, unit: JobUnit, open_jobs: deque[_Job], in_order: bool) -> Iterator[_Job]:
        for job in list(open_jobs):
            if job.settled:
                open_jobs.remove(job)
                self._counts["jobs"] += 1
                unit.merge_job(job.value, job.answer)
                yield job
            elif in_order:
                return

    def _drop(self, unit: JobUnit, open_jobs: deque[_Job], again: deque[_Job]) -> None:
        while self._lost:
            job = self._lost.popleft()
            if not job.settled and job in open_jobs and job not in again:
                self._counts["redone"] += 1
                if unit.drop_job(job.value) is True:
                    job.settled = job.taken_back = True
                    open_jobs.remove(job)
                else:
                    again.append(job)
        for job in [job for job in again if job.settled]:  # its late answer has come after all
            again.remove(job)

    def _free(self, unit: JobUnit) -> list[_Worker]:
        serving = [worker for worker in self._workers.values() if worker.joined]
        if not self._gathered and self._first_joined is not None:
            late = time.monotonic() - self._first_joined > GATHER_SECONDS
            coming = max(
                self._processes.alive - len(serving), sum(x.busy for x in self._workers.values())
            )
            self._gathered = len(serving) >= self._wanted if self._wanted else late or not coming
        kind = unit.job_policy().kind
        speeds = {worker: worker.slave.speed(kind) for worker in serving}
        mean = statistics.fmean([speed for speed in speeds.values() if speed] or [1])
        for worker, speed in speeds.items():
            worker.slave.power = (speed or mean) / mean
        return [
            worker for worker in serving if not (worker.busy or worker.silent) and self._gathered
        ]

    def _wait(self, unit: JobUnit) -> None:
        """For one event, or a moment."""
        self._processes.poll(any_joined=self._first_joined is not None)
        alone = not any(
            worker.serving and (worker.job or not worker.busy) for worker in self._workers.values()
        )
        if (
            alone
            and len(self._processes)
            and not self._processes.alive
            and not self._counts["joined"]
        ):
            raise MokoshError("no slave could start. Their errors are above.")
        if alone and not self._said_waiting:
            _log.info("waiting for slaves")
        self._said_waiting = alone
        if alone:
            unit.root.interrupts.raise_pending()  # no step can end, so the last snapshot stands
        unit.root.heartbeat()
        self._take_events(unit)
        for worker in self._workers.values():
            if worker.job is not None and time.monotonic() - worker.sent_at > self._allowed(
                unit, worker, worker.job
            ):
                _log.warning("slave %s is late, so its job goes to another", worker.slave.name)
                self._lost.append(worker.job)
                worker.job, worker.silent = None, True

    def _take_events(self, unit: JobUnit) -> None:
        run_of(unit).status.tick()
        try:
            self._events.get(timeout=min(IDLE_SECONDS, max(0.05, self._timeout or IDLE_SECONDS)))()
            while True:
                self._events.get_nowait()()
        except queue.Empty:
            pass
        for worker in self._workers.values():
            waited = time.monotonic() - worker.pinged_at
            if worker.ping is not None and waited > self._setup["patience"] and worker.serving:
                _log.warning("slave %s does not answer, so the others go on", worker.slave.name)
                worker.silent = True
            elif worker.silent and waited > PING_SECONDS:
                self._ping(worker)

    def _ping(self, worker: _Worker) -> None:
        def on_reply(reply: Reply) -> None:
            worker.ping, worker.silent = None, "data" not in reply

        if worker.ping is None:
            worker.pinged_at = time.monotonic()
            worker.ping = self._tell(worker.address, None, {}, on_reply)

    def _tell(
        self, address: str, path: str | None, request: Request, on_reply: Callable[[Reply], None]
    ) -> Future[Reply]:
        def done(future: Future[Reply]) -> None:
            if not future.cancelled():
                self._events.put(lambda: on_reply(future.result()))

        future = self._messenger.send(address, path, request)
        future.add_done_callback(done)
        return future

    def _allowed(self, unit: JobUnit, worker: _Worker, job: _Job) -> float:
        """The seconds that a job may take. A new slave is taken to be the slowest."""
        if self._timeout is not None:
            return self._timeout_scale * self._timeout
        kind = unit.job_policy().kind
        others = filter(None, (x.slave.speed(kind) for x in self._workers.values()))
        if not (speed := worker.slave.speed(kind) or min(others, default=None)):
            return UNKNOWN_TIMEOUT
        return self._timeout_scale * max(
            LEAST_TIMEOUT, TIMEOUT_FACTOR * unit.job_size(job.value) / speed
        )

    def _send(self, unit: JobUnit, worker: _Worker, job: _Job) -> None:
        kind, size = unit.job_policy().kind, unit.job_size(job.value)
        worker.busy, worker.job, worker.sent_at = True, job, time.monotonic()

        def on_reply(reply: Mapping[str, Any]) -> None:
            worker.busy, worker.job, worker.silent = False, None, False
            if job.settled:
                if job.taken_back:
                    self._timeout_scale *= 2  # or no such job would ever count
                return
            if "traceback" in reply:
                raise MokoshError(f"slave {worker.slave.name} failed:\n{reply['traceback']}")
            job.settled, job.answer, job.slave = True, from_wire(reply["answer"]), worker.slave
            worker.jobs += 1
            worker.slave.record(kind, size, reply["seconds"])

        self._submit(worker, on_reply, do_job, self._setup["id"], unit.path, job.wire)

    def _submit(
        self, worker: _Worker, on_reply: Callable[[Any], None], function: Any, *args: Any
    ) -> None:
        """Each task is bound to its worker, so that only this executor decides who redoes it."""
        wants_log = self._setup["wants_log"]
        call = Call(with_log, function, *args) if wants_log else Call(function, *args)
        future = self._client.submit(
            call, key=f"mokosh-{uuid.uuid4().hex}", workers=[worker.address]
        )
        worker.futures = [future]

        def fetch() -> None:  # on a thread of its own, since a frozen worker would never answer
            try:
                reply = future.result()
            except BaseException as error:
                text = repr(error)
                self._events.put(lambda: self._on_failure(worker, text))
            else:
                for entry in reply.get("log", ()):
                    self._on_log(worker.slave.name, entry)
                self._events.put(lambda: on_reply(reply))

        threading.Thread(target=fetch, daemon=True).start()

    def _on_failure(self, worker: _Worker, text: str) -> None:
        if self._workers.get(worker.address) is worker:
            _log.warning("slave %s is of no use: %s", worker.slave.name, text)
            if worker.job is not None:
                self._lost.append(worker.job)
            worker.joined, worker.busy, worker.job = False, False, None

    def _on_scheduler_event(self, event: tuple[float, Mapping[str, Any]]) -> None:
        if event[1].get("action") in ("add-worker", "remove-worker"):
            self._news.set()

    def _watch(self) -> None:
        known: Mapping[str, Any] = {}
        while not self._closed.is_set():
            self._news.clear()
            try:
                addresses = self._client.nthreads().keys()
                if addresses != known.keys():
                    workers = self._client.scheduler_info(n_workers=-1)["workers"]
                    if workers.keys() == addresses:  # or it is stale, and is asked for again
                        known = workers
                        self._events.put(partial(self._on_workers, known))
            except Exception as error:
                self._events.put(partial(_raise, f"the scheduler is gone: {error}"))
                return
            self._news.wait(POLL_SECONDS if known.keys() == addresses else IDLE_SECONDS)

    def _on_workers(self, workers: Mapping[str, Any]) -> None:
        for address in self._workers.keys() - workers.keys():
            worker = self._workers.pop(address)
            if worker.job is not None:
                self._lost.append(worker.job)
            if worker.joined:
                self._counts["lost"] += 1
                self._gone.append(worker)
                _log.warning(
                    "slave %s is gone%s",
                    worker.slave.name,
                    "; its job is redone" if worker.job else "",
                )
            worker.joined = False
            for future in filter(None, [*worker.futures, worker.ping]):
                future.cancel()
        for address in workers.keys() - self._workers.keys():
            worker = self._workers[address] = _Worker(
                address, Slave(str(workers[address].get("name", address)))
            )
            self._addresses[worker.slave] = address
            self._submit(worker, partial(self._on_set_up, worker), set_up, self._setup)

    def _on_set_up(self, worker: _Worker, reply: Mapping[str, str]) -> None:
        worker.busy = False
        if "refusal" in reply:
            _log.warning("slave %s is refused: %s", worker.slave.name, reply["refusal"])
            for future in worker.futures:
                future.release()  # which tells the slave that it may leave
            return
        worker.joined, self._first_joined = True, self._first_joined or time.monotonic()
        self._counts["joined"] += 1
        worker.device = reply["device"]
        _log.info("slave %s has joined: %s", worker.slave.name, reply["device"])


def _raise(text: str) -> None:
    raise MokoshError(text)
