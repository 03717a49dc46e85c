"""The folder in which a run keeps its configuration, metrics, log, snapshots and model."""

from __future__ import annotations

import errno
import functools
import gc
import itertools
import json
import logging
import os
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InputError, MokoshError, NewerFormat
from ..keypaths import walk_paths
from .files import BRIEFLY, as_json, to_json, when_free, write_file

if TYPE_CHECKING:
    from filelock import BaseFileLock

FORMAT_VERSION = 2  # version 1 has no snapshots, and only "config" in its marker
# Of the defaults, which a run keeps as they were when it began. The rules for reading data changed
# with the second, the ready recipes with the third, and that for a table's quantities with the
# fourth.
EDITION = 4
MARKER = "run.json"
METRICS = "metrics.jsonl"
MODEL = "model.safetensors"
RESULT = "result.json"
LOG = "log.txt"
STATUS = "status.json"
REVIEW = "review.json"
SNAPSHOTS = "snapshots"
MODELS = "models"
MEMBERS = "members"
TRIALS = "trials"
TENSORBOARD = "tensorboard"
LOCK = ".lock"
MOST_DOCUMENT_BYTES = 64 * 2**20
_NO_LOCKS = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL}
_SNAPSHOT_FILES = f"{SNAPSHOTS}/[0-9][0-9][0-9][0-9][0-9][0-9]*.safetensors"
_OF_PARTS = (MODEL, RESULT, METRICS, STATUS, MARKER)
# Snapshots go first, so that a crash in between leaves nothing to resume from.
_RUN_FILES = (
    *(
        _SNAPSHOT_FILES,
        *(f"{part}/[0-9]*/{_SNAPSHOT_FILES}" for part in (MEMBERS, TRIALS)),
        f"{MODELS}/epoch-*.safetensors",
        f"{TENSORBOARD}/events.out.tfevents.*",
    ),
    *(METRICS, MODEL, RESULT, LOG, STATUS, REVIEW),
    *(f"{part}/[0-9]*/{name}" for part in (MEMBERS, TRIALS) for name in _OF_PARTS),
)


def read_marker(folder: Path) -> dict[str, Any]:
    """What run.json says of a run: `version` and `config`, and from version 2, `id` and `seed`."""
    path = folder / MARKER
    if (facts := read_document(path, "run", FORMAT_VERSION)) is None:
        raise InputError(f"{folder} holds no run: it has no {MARKER}.")
    if not isinstance(facts.get("config"), dict):
        raise InputError(f"{path} is damaged: it holds no run.")
    return facts


def edition_of(folder: Path) -> int:
    """The edition under which the folder's run began."""
    edition = read_marker(folder).get("edition", 1)
    return int(edition) if edition in range(1, EDITION) else EDITION


def read_document(path: Path, kind: str, version: int) -> dict[str, Any] | None:
    """A JSON file of a run's folder, in a format version up to `version`; or None if absent."""
    try:
        if path.stat().st_size > MOST_DOCUMENT_BYTES:
            raise ValueError(f"it may have up to {MOST_DOCUMENT_BYTES >> 20} MiB")
        facts: dict[str, Any] = json.loads(when_free(path.read_bytes, BRIEFLY))
        if facts["format"] != kind:
            raise ValueError(f"it holds no {kind}")
        newer = facts["version"] > version
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}.") from error
    if newer:
        raise NewerFormat(path, facts["version"], version)
    return facts


def _locked(path: Path) -> BaseFileLock:
    """Take a lock that ends with its process, or raise BlockingIOError.

    A file system with no locks lets everyone in: a marker file would outlast a killed run.
    """
    import filelock  # here, as a run that saves nothing need not wait for it

    lock = filelock.FileLock(path, blocking=False, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise BlockingIOError from error
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    return lock


class RunFolder:
    """A run's folder, made when something is first written to it. One run at a time can use it.

    Args:
        path: Where. By default a new folder under `runs/`, named after `name` and the time.
        config: The resolved configuration, stored in run.json.
        overwrite: Allow a folder that holds an earlier run, whose files are then replaced.
        resume: Go on from the folder's last snapshot, or start if it has none.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        name: str = "run",
        config: Mapping[str, Any] | None = None,
        overwrite: bool = False,
        resume: bool = False,
    ) -> None:
        if resume and path is None:
            raise InputError("--resume needs the run's folder. Add --out RUN.")
        if resume and overwrite:
            raise InputError("--resume keeps the run that --overwrite would replace. Pass one.")
        self.resume, self.seed, self.made = resume, 0, False
        with self._making():  # absolute, as a notebook may change directory beside its run
            self._path = None if path is None else Path(path).absolute()
            self._runs = None if self._path else Path("runs").absolute()
        self._name = re.sub(r"[^\w.-]+", "-", name)
        self._config = dict(config or {})
        self._overwrite = overwrite
        self._id = uuid.uuid4().hex
        self._lock: BaseFileLock | None = None
        self._require_permission()
        self.edition = EDITION
        if resume and self._path is not None and self.snapshots():
            with suppress(InputError):  # the snapshots alone are enough to go on from
                self.edition = edition_of(self._path)

    def _require_permission(self) -> None:
        path = self._path
        if path is None or self._overwrite or not os.path.exists(path / MARKER):
            return
        if not self.resume:
            raise InputError(
                f"{self} already holds a run. Choose another folder, or pass --resume or "
                "--overwrite."
            )
        if not self.snapshots() and ((path / RESULT).exists() or read_marker(path)["version"] < 2):
            raise InputError(
                f"{self} holds a run with no snapshots, which starting anew would replace. "
                "Choose another folder, or pass --overwrite."
            )

    @property
    def path(self) -> Path:
        """The folder, which exists once this has been asked for."""
        if not self.made or self._path is None:
            with self._making():
                self._path = self._path or self._claim_new()
                self.hold()
                self._require_permission()
                if (self._path / MARKER).exists() and not (self.resume and self.snapshots()):
                    self._remove(*_RUN_FILES)
            self._write_marker(self._path)
        return self._path

    def __str__(self) -> str:
        """As a user would type it: from the working directory, if it lies under that."""
        with suppress(ValueError, OSError):
            return str(self._path and self._path.relative_to(Path.cwd()))
        return str(self._path)

    def hold(self) -> None:
        """Keep other runs out until `release`."""
        if self._lock is not None or self._path is None:
            return
        with self._making():
            self._path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock = _locked(self._path / LOCK)
            except BlockingIOError:
                gc.collect()  # the holder may be a forgotten workflow of this process
                self._lock = _locked(self._path / LOCK)
        if self.made and read_marker(self._path).get("id") != self._id:
            self.release()
            raise InputError(f"another run has taken over {self} since this one stopped.")

    def release(self) -> None:
        """Let other runs use the folder."""
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def snapshots(self) -> list[Path]:
        """The snapshot files in the folder, oldest first."""
        found = self._path.glob(_SNAPSHOT_FILES) if self._path else ()
        return sorted((x for x in found if x.stem.isdecimal()), key=lambda x: int(x.stem))

    def go_back(self, metrics_bytes: int) -> None:
        """Make the folder's files those of the moment of a snapshot."""
        assert self._path is not None
        if (self._path / MARKER).exists():
            earlier = read_marker(self._path)
            self._id = earlier.get("id", self._id)
            self._report_changes(earlier["config"])
        with self._making():
            self._remove(RESULT, REVIEW)
            metrics = self._path / METRICS
            if metrics.exists() and metrics.stat().st_size > metrics_bytes:
                when_free(lambda: os.truncate(metrics, metrics_bytes))
        self._write_marker(self._path)

    def add_metrics(self, record: Mapping[str, Any]) -> None:
        """Append a line to metrics.jsonl. Rewriting the file would grow slower with each epoch."""
        with self._metrics() as file:
            file.write(f"{to_json(record)}\n".encode())

    def sync_metrics(self) -> int:
        """Get metrics.jsonl onto the disk, and return its size."""
        if not (self.path / METRICS).exists():
            return 0
        with self._metrics() as file:
            os.fsync(file.fileno())
            return int(file.tell())

    @contextmanager
    def _metrics(self) -> Iterator[Any]:
        path = self.path / METRICS
        try:
            with when_free(lambda: path.open("ab")) as file:
                yield file
        except OSError as error:
            raise MokoshError(f"cannot write {path}: {error.strerror}.") from error

    @contextmanager
    def _making(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError as error:
            raise InputError(
                f"another run is using {self}. Wait for its end, or choose another folder."
            ) from error
        except OSError as error:
            raise InputError(
                f"cannot make the run folder {error.filename}: {error.strerror}. "
                "Choose another with --out."
            ) from error

    def _remove(self, *patterns: str) -> None:
        """Also what writes that were cut short have left."""
        assert self._path is not None
        for pattern in (*patterns, *(f"{x}/.*.*.tmp" for x in (".", SNAPSHOTS, MODELS))):
            for path in list(self._path.glob(pattern)):
                when_free(functools.partial(path.unlink, missing_ok=True))

    def _write_marker(self, path: Path) -> None:
        facts = {"format": "run", "version": FORMAT_VERSION, "id": self._id, "seed": self.seed}
        facts |= {"edition": self.edition, "config": self._config}
        write_file(path / MARKER, to_json(facts, indent=2).encode())
        self.made = True

    def _report_changes(self, earlier: Mapping[str, Any]) -> None:
        if not self._config:  # resumed from Python, which knows of no configuration
            self._config = dict(earlier)
        then, now = dict(walk_paths(earlier)), dict(walk_paths(as_json(self._config)))
        for key in {**then, **now}:
            if to_json(then.get(key)) != to_json(now.get(key)):
                logging.getLogger("mokosh").warning(
                    "%s was %s, and is now %s.", key, to_json(then.get(key)), to_json(now.get(key))
                )

    def _claim_new(self) -> Path:
        stem = f"{self._name}-{time.strftime('%Y%m%d-%H%M%S')}"
        assert self._runs is not None
        self._runs.mkdir(exist_ok=True)
        for attempt in itertools.count(1):
            path = self._runs / (stem if attempt == 1 else f"{stem}-{attempt}")
            try:
                path.mkdir()
            except FileExistsError:
                continue
            break
        return path
