"""The machines to start slaves on: as listed, of a SLURM allocation, or of a YARN cluster."""

import http.client
import itertools
import json
import os
import re
import urllib.parse
import urllib.request
from argparse import Namespace
from collections.abc import Iterator

from mokosh.engine import InputError
from mokosh.engine.shell import split_command

from .slurm import require_reachable_master

MOST_NODES = 10_000
MOST_BYTES = 64 * 2**20
NODE = re.compile(r"((?:\w[\w.-]*@)?\w[\w.-]*)(?::(\d{1,5}))?", re.ASCII)  # nothing like an option


def nodes_of(args: Namespace) -> list[str]:
    """Each as [USER@]HOST[:PORT]. One that is listed twice gets two slaves.

    There are none for --workers, which a wrapper may yet send to nodes of SLURM's choice.
    """
    if args.workers and args.slave_launch_transform:
        require_reachable_master(wrapper_words(args.slave_launch_transform), args.listen_address)
    nodes = expand(args.nodes, "--nodes") if args.nodes else []
    if args.slurm_nodes:
        if not (listed := os.environ.get("SLURM_JOB_NODELIST")):
            raise InputError(
                "--slurm-nodes needs SLURM_JOB_NODELIST. Run it under sbatch or salloc."
            )
        nodes += expand(listed, "SLURM_JOB_NODELIST")
    return nodes + (yarn_nodes(args.yarn_nodes) if args.yarn_nodes else [])


def wrapper_words(template: str) -> list[str]:
    """The words of --slave-launch-transform."""
    try:
        words = split_command(template)
    except ValueError as error:
        raise InputError(f"--slave-launch-transform: {error}.") from error
    if not any("%s" in word for word in words):
        raise InputError('--slave-launch-transform needs %s, for the slave\'s command: "srun %s".')
    return words


def expand(text: str, source: str) -> list[str]:
    """SLURM's lists, such as "gpu[01-03,7],login"."""
    entries = re.split(r",(?![^\[]*\])", text)
    names = (name for entry in entries for name in _names(entry.strip()))
    return _checked(list(itertools.islice(names, MOST_NODES + 1)), source)


def _names(entry: str) -> Iterator[str]:
    number = r"\d{1,9}(?:-\d{1,9})?"
    if entry.count("[") > 8 or not (match := re.search(rf"\[({number}(?:,{number})*)\]", entry)):
        yield entry
        return
    for span in match[1].split(","):
        first, _, last = span.partition("-")
        for at in range(int(first), int(last or first) + 1) or [-1]:
            middle = f"{at:0{len(first)}}" if at >= 0 else f"({span})"
            yield from _names(entry[: match.start()] + middle + entry[match.end() :])


def yarn_nodes(url: str) -> list[str]:
    """The running nodes that a ResourceManager knows of."""
    if urllib.parse.urlsplit(url).scheme not in ("http", "https"):
        raise InputError(f"--yarn-nodes takes an address such as http://manager:8088, not {url!r}.")
    whole = (
        f"{url.rstrip('/').removesuffix('/ws/v1/cluster/nodes')}/ws/v1/cluster/nodes?states=RUNNING"
    )
    try:
        request = urllib.request.Request(whole, headers={"Accept": "application/json"})
        with urllib.request.urlopen(request, timeout=30) as response:
            nodes = (json.loads(response.read(MOST_BYTES))["nodes"] or {}).get("node", [])
        names = [str(node["nodeHostName"]) for node in nodes if node["state"] == "RUNNING"]
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"cannot ask {url} for its nodes: {error}.") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{url} does not answer as a YARN ResourceManager: {error!r}.") from error
    return _checked(list(dict.fromkeys(names)), url)


def _checked(nodes: list[str], source: str) -> list[str]:
    if not 0 < len(nodes) <= MOST_NODES:
        raise InputError(f"{source} must give from 1 to {MOST_NODES:,} nodes.")
    for node in nodes:
        if not NODE.fullmatch(node):
            raise InputError(f"{source} gives {node[:80]!r}, which is no [USER@]HOST[:PORT].")
    return nodes
