"""Starts slaves, here or over ssh, starts them again, and sees that none outlives the master."""

import logging
import os
import shlex
import signal
import subprocess
import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from mokosh.engine import Device, InputError
from mokosh.engine.host import fast_cores
from mokosh.engine.shell import join_command

from .nodes import NODE, wrapper_words
from .slurm import for_one_slave

REFUSED = 2  # a slave's exit status: starting it again would change nothing
MOST_PAUSE = 60.0  # before a slave that keeps dying is started again
EXIT_SECONDS = 3.0  # for a slave to go by itself
Join = Callable[[Sequence[str]], str]


def transformed(
    template: str | None, command: Sequence[str], join: Join = join_command
) -> list[str]:
    """No shell reads either. Inside a longer word, the command is quoted for one."""
    if template is None:
        return list(command)
    words = for_one_slave(wrapper_words(template))
    bare = [at for at, word in enumerate(words) if word == "%s"]
    # `sh -c %s` wants one word, and `srun %s` many.
    spread = [at for at in bare if not (at and words[at - 1] == "-c" and words[0].endswith("sh"))]
    return [
        part
        for at, word in enumerate(words)
        for part in (command if at in spread else [word.replace("%s", join(command))])
    ]


@dataclass
class _SlaveProcess:
    name: str
    command: list[str]
    secret: bytes | None  # for its standard input
    process: subprocess.Popen[bytes] | None = None
    started_at: float = 0.0
    due_at: float | None = 0.0
    pause: float = 0.1


class SlaveProcesses:
    """The slaves that a master starts: those of --workers, and one for each of `nodes`.

    Args:
        joining: A slave's arguments, but for its credentials and device.
    """

    def __init__(
        self,
        args: Namespace,
        nodes: Sequence[str],
        joining: Sequence[str],
        credentials: Path | None,
        device: Device,
    ) -> None:
        self._respawn, self._slaves = args.respawn, list[_SlaveProcess]()
        common = ["-m", "mokosh.launcher", *joining, "--precision", args.precision, "--launched"]
        if args.blas != "auto":
            common += ["--blas", args.blas]
        if args.no_numba:
            common.append("--no-numba")
        if args.no_fallback:
            common.append("--no-fallback")
        if args.device_memory:
            common += ["--device-memory", args.device_memory]

        def command(python: str, secret: object, *own: str, join: Join = join_command) -> list[str]:
            access = ["--insecure"] if credentials is None else ["--credentials", str(secret)]
            return transformed(args.slave_launch_transform, [python, *common, *access, *own], join)

        for number in range(args.workers or 0):
            threads = args.threads or max(1, fast_cores() // args.workers)
            own = [
                "--backend",
                device.backend,
                "--device",
                str((args.device + number) % device.count),
            ]
            if args.slave_launch_transform and not args.threads:  # it may land on any machine
                own, threads = ["--backend", args.backend], None
            own += ["--threads", str(threads)] if threads else []
            path = credentials and credentials.absolute()
            self._slaves.append(
                _SlaveProcess(f"worker {number + 1}", command(sys.executable, path, *own), None)
            )
        seen, counts = Counter[str](), Counter(nodes)
        for node in nodes:
            own = ["--backend", args.backend, "--share", f"{seen[node]}/{counts[node]}"]
            python = args.slave_python or sys.executable
            remote = shlex.join(command(python, "-", *own, join=shlex.join))  # for a POSIX shell
            seen[node] += 1
            line = _ssh(node, args.ssh_config, f"cd {shlex.quote(os.getcwd())} && exec {remote}")
            self._slaves.append(
                _SlaveProcess(node, line, credentials.read_bytes() if credentials else None)
            )

    def __len__(self) -> int:
        return len(self._slaves)

    @property
    def alive(self) -> int:
        """How many run, or will again."""
        return sum(slave.process is not None or slave.due_at is not None for slave in self._slaves)

    def poll(self, *, any_joined: bool) -> None:
        """Start those that are due. Until one has joined, a failure is no reason to try again."""
        now = time.monotonic()
        for slave in self._slaves:
            if slave.process is not None and (status := slave.process.poll()) is not None:
                slave.process, again = None, self._respawn and status != REFUSED and any_joined
                logging.getLogger("mokosh").warning(
                    "%s has exited with status %d%s",
                    slave.name,
                    status,
                    "; restarting it" if again else "",
                )
                slave.pause = (
                    0.1
                    if now - slave.started_at > 10 * slave.pause
                    else min(2 * slave.pause, MOST_PAUSE)
                )
                slave.due_at = now + slave.pause if again else None
            if slave.due_at is not None and now >= slave.due_at:
                slave.process, slave.started_at, slave.due_at = _start(slave), now, None

    def close(self) -> None:
        """Give them a moment to exit, and kill those that have not."""
        deadline = time.monotonic() + EXIT_SECONDS
        for process in (slave.process for slave in self._slaves if slave.process is not None):
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            if process.returncode is None:
                _kill(process)
            process.wait()


def _kill(process: subprocess.Popen[bytes]) -> None:
    """A wrapper's children too."""
    if sys.platform == "win32":
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
    else:
        with suppress(ProcessLookupError, PermissionError):  # macOS, if it has just exited
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def _ssh(node: str, config: str | None, command: str) -> list[str]:
    match = NODE.fullmatch(node)
    assert match is not None
    options = ["-o", "BatchMode=yes", "-o", "StrictHostKeyChecking=yes", "-o", "ConnectTimeout=20"]
    options += ["-o", "ServerAliveInterval=15"]
    if config:
        options += ["-F", config]
    if match[2]:
        options += ["-p", match[2]]
    return ["ssh", "-T", *options, "--", match[1], command]


def _start(slave: _SlaveProcess) -> subprocess.Popen[bytes]:
    """In a group of its own, so that Ctrl-C reaches the master alone, which then saves."""
    try:
        process = subprocess.Popen(
            slave.command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
            creationflags=getattr(
                subprocess, "CREATE_NEW_PROCESS_GROUP", 0
            ),  # Windows has no sessions
        )
    except OSError as error:
        raise InputError(f"cannot start {slave.command[0]}: {error.strerror}.") from error
    assert process.stdin is not None
    with suppress(OSError), process.stdin:
        process.stdin.write(slave.secret or b"")
    return process
