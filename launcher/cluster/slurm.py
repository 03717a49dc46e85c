"""Slaves that SLURM starts, through --slave-launch-transform."""

import logging
import os
from collections.abc import Sequence
from pathlib import PurePath

from mokosh.engine import InputError

from .addresses import Address


def for_one_slave(words: Sequence[str]) -> list[str]:
    """A wrapper's `words`, with the options by which srun or sbatch runs one slave to its end.

    They come first, so that the user's own prevail.
    """
    if (at := _command_at(words)) is None:
        return list(words)
    own = [word.partition("=")[0] for word in words[at + 1 :]]
    added = ["--wait"] if PurePath(words[at]).name == "sbatch" else _of_one_step(own)
    return [*words[: at + 1], *added, *words[at + 1 :]]


def _of_one_step(own: Sequence[str]) -> list[str]:
    """By default, a step has all the job's tasks, and holds all its cores and memory."""
    options = ["--nodes=1", "--ntasks=1"]
    if "SLURM_JOB_ID" not in os.environ:  # srun asks for a job of its own
        return options
    if "SLURM_NTASKS_PER_NODE" in os.environ:
        options.append("--ntasks-per-node=1")
    if cores := os.environ.get("SLURM_CPUS_PER_TASK"):  # which srun does not inherit, from 22.05
        options.append(f"--cpus-per-task={cores}")
    if not {"--exclusive", "--overlap", "--whole"} & set(own):
        options.append("--exact")
    if "SLURM_MEM_PER_NODE" in os.environ and not any(x.startswith("--mem") for x in own):
        options.append("--mem=0")  # the job's, shared with its other steps
    return options


def require_reachable_master(words: Sequence[str], listen_address: str | None) -> None:
    """Slaves that a wrapper's `words` may start on other nodes cannot use loopback."""
    if (at := _command_at(words)) is None:
        return
    command = PurePath(words[at]).name
    on_the_only_node = "SLURMD_NODENAME" in os.environ and os.getenv("SLURM_JOB_NUM_NODES") == "1"
    if command == "srun" and on_the_only_node:
        return
    if listen_address is None:
        raise InputError(
            f"{command} may start slaves on other nodes, which need --listen-address to find the "
            'master by. Add --listen-address "$(hostname):0".'
        )
    if (address := Address.parse(listen_address, "--listen-address")).is_loopback:
        logging.getLogger("mokosh").warning(
            "%s is a loopback address here, so slaves on other nodes will not reach the master.",
            address.host,
        )


def _command_at(words: Sequence[str]) -> int | None:
    names = (PurePath(word).name for word in words)
    return next((at for at, name in enumerate(names) if name in ("srun", "sbatch")), None)
