"""Gives a prepared workflow its slaves: hosts or finds a scheduler, and may start some."""

import logging
import threading
import uuid
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from mokosh.engine import InputError, JobUnit, MokoshError, Workflow
from mokosh.engine.errors import number, whole_number
from mokosh.engine.runs.files import as_json
from mokosh.engine.shell import join_command
from mokosh.engine.workflow.capture import facts_of
from mokosh.engine.workflow.jobs import use_executor
from mokosh.units.training.sharing import Sharing

from ..logs import Logs
from ..run_spec import RunSpec
from ..search.planning import PLAN_OPTIONS
from .addresses import Address
from .credentials import make_credentials, security
from .dask_executor import LEAST_TIMEOUT, DaskExecutor
from .dask_setup import first_cause, load_dask
from .messages import Messenger
from .nodes import nodes_of
from .slave_processes import SlaveProcesses, transformed
from .tasks import forget

CREDENTIALS = "credentials.pem"
MOST_WORKERS = 1024
LEAST_PATIENCE = 5.0  # seconds for a slave to answer a message, however short a job's timeout
CLOSE_SECONDS = 5  # a frozen slave must not keep the master from its end

_log = logging.getLogger("mokosh")


class Master:
    """Checks the options at once, before the data is read."""

    def __init__(self, args: Namespace, logs: Logs) -> None:
        self._args, self._nodes, self._logs = args, nodes_of(args), logs
        transformed(args.slave_launch_transform, [])
        for name in ("workers", "wait_for", "sync_steps", "shards"):
            if (value := getattr(args, name)) is not None:
                whole_number(f"--{name.replace('_', '-')}", value)
        if (args.workers or 0) > MOST_WORKERS:
            raise InputError(f"--workers may be up to {MOST_WORKERS}, not {args.workers}.")
        for name, least, below in (
            ("job_timeout", 1e-3, 1e9),
            ("outer_lr", 1e-9, 1e9),
            ("outer_momentum", 0, 1),
            ("inner_lr_factor", 1e-9, 1e9),
            ("slave_death_probability", 0, 1),
        ):
            if (value := getattr(args, name)) is not None:
                number(f"--{name.replace('_', '-')}", value, least, below)
        if args.scheduler and (args.listen_address or args.workers or self._nodes):
            raise InputError(
                "--scheduler uses a cluster as it is, and neither listens nor starts slaves."
            )
        if self._nodes and not args.listen_address:
            raise InputError("slaves on other nodes need --listen-address, to find the master by.")
        if args.shards and not args.deterministic:
            raise InputError(
                "--shards is for --deterministic. Otherwise there is one for each slave."
            )
        option = "--scheduler" if args.scheduler else "--listen-address"
        self._address = Address.parse(args.scheduler or args.listen_address or ":0", option)
        self.sharing = Sharing(
            args.deterministic,
            args.shards or 4,
            args.sync_steps,
            args.outer_lr,
            args.outer_momentum,
            args.inner_lr_factor,
        )
        self._distributed = load_dask()

    @contextmanager
    def attached_to(self, workflow: Workflow, spec: RunSpec) -> Iterator[DaskExecutor]:
        """While this lasts, the workflow's jobs go to slaves."""
        args = self._args
        if not any(isinstance(unit, JobUnit) for _, unit in workflow.walk()):
            raise InputError(
                f"{workflow.name} has no Trainer and no JobUnit, so slaves would have no work."
            )
        with ExitStack() as stack:
            credentials = None if args.insecure or args.scheduler else self._credentials(workflow)
            client = self._connect(stack) if args.scheduler else self._host(stack, credentials)
            joining = [*spec.words, "--master-address", str(self._address)]
            processes = SlaveProcesses(args, self._nodes, joining, credentials, workflow.device)
            setup = self._setup(workflow, spec)
            if args.scheduler:
                stack.callback(_dismiss, client, setup["id"])
            else:
                access = (
                    ["--credentials", str(credentials.absolute())]
                    if credentials
                    else ["--insecure"]
                )
                _log.info("to join: %s", join_command(["mokosh", *joining, *access]))
            executor = DaskExecutor(
                client,
                Messenger(client, setup["id"], direct=not args.scheduler),
                setup,
                processes,
                self.sharing,
                args.job_timeout,
                args.wait_for,
                self._logs.from_slave,
            )
            use_executor(workflow, executor)
            try:
                yield executor
            finally:
                executor.close()
                try:
                    stack.close()
                finally:
                    processes.close()

    def _credentials(self, workflow: Workflow) -> Path:
        """They stay, so that the same command joins a run that is resumed."""
        assert workflow.folder is not None
        path = Path(self._args.credentials or workflow.folder.path / CREDENTIALS)
        if not path.exists():
            make_credentials(path)
        return path

    def _host(self, stack: ExitStack, credentials: Path | None) -> Any:
        if credentials is None:
            _log.warning(
                "with --insecure, whoever can reach %s can run code here.", self._address.host
            )
        access, protocol = security(credentials), "tls" if credentials else "tcp"
        options = {"host": str(self._address), "protocol": protocol, "security": access}
        options |= {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
        try:
            scheduler = {"cls": self._distributed.Scheduler, "options": options}
            cluster = self._distributed.SpecCluster(
                scheduler=scheduler, security=access, shutdown_on_close=False
            )
        except (OSError, RuntimeError) as error:
            raise InputError(f"cannot listen at {self._address}: {first_cause(error)}.") from error
        stack.callback(_close, cluster)
        port = int(cluster.scheduler_address.rpartition(":")[2])
        self._address = Address(self._address.host, port)
        client = self._distributed.Client(
            f"{protocol}://{self._address}",
            security=access,
            set_as_default=False,
            direct_to_workers=True,
        )
        stack.callback(_close, client)
        client.run_on_scheduler(_shut_http_port)
        return client

    def _connect(self, stack: ExitStack) -> Any:
        """With no --credentials, Dask's own configuration decides about TLS."""
        args = self._args
        access = security(Path(args.credentials)) if args.credentials else None
        protocol = "tls://" if args.credentials or args.scheduler.startswith("tls:") else "tcp://"
        try:
            client = self._distributed.Client(
                f"{protocol}{self._address}", security=access, timeout=10, set_as_default=False
            )
        except (OSError, TypeError, RuntimeError) as error:
            raise MokoshError(
                f"cannot reach a Dask scheduler at {args.scheduler}: {error}"
            ) from error
        stack.callback(_close, client)
        return client

    def _setup(self, workflow: Workflow, spec: RunSpec) -> dict[str, Any]:
        """What a slave needs to build the same workflow, and to check that it has."""
        args = self._args
        device = ["--backend", args.backend, "--precision", args.precision]
        if args.blas != "auto":
            device += ["--blas", args.blas]
        if args.threads:
            device += ["--threads", str(args.threads)]
        return {
            "id": uuid.uuid4().hex,
            "words": spec.words,
            "sources": spec.sources() if args.scheduler else {},
            "device_options": device,
            "config": as_json(spec.config),
            "plan": {name: getattr(args, name) for name in PLAN_OPTIONS},
            "seed": workflow.seed,
            "edition": workflow.edition,
            "threads": (args.threads or 1) if args.deterministic else None,  # bits depend on it
            "death_probability": args.slave_death_probability,
            "patience": max(LEAST_PATIENCE, args.job_timeout or LEAST_TIMEOUT),
            "wants_log": bool(args.log_mongo),
            "code": spec.code_facts(),
            "facts": facts_of(workflow),
        }


def _shut_http_port(dask_scheduler: Any) -> None:
    """Dask has no option to leave it closed, and passes its scheduler by this argument's name."""
    dask_scheduler.http_server.stop()


def _dismiss(client: Any, master: str) -> None:
    """Tell the workers of a cluster that stays up to drop this master's workflow."""

    def tell() -> None:
        with suppress(Exception):
            client.run(forget, master, wait=False)

    thread = threading.Thread(target=tell, daemon=True)
    thread.start()
    thread.join(CLOSE_SECONDS)


def _close(part: Any) -> None:
    with suppress(Exception):
        part.close(timeout=CLOSE_SECONDS)
