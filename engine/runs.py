"""The folder in which a run keeps its configuration, metrics, log and model."""

import itertools
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .errors import InputError, MokoshError
from .storage import to_json, write_file

FORMAT_VERSION = 1
MARKER = "run.json"
METRICS = "metrics.jsonl"
MODEL = "model.safetensors"
RESULT = "result.json"
LOG = "log.txt"


class RunFolder:
    """A run's folder, made when something is first written to it.

    Args:
        path: Where. By default a new folder under `runs/`, named after `name` and the time.
        config: The resolved configuration, stored in run.json.
        overwrite: Allow a folder that holds an earlier run, whose files are then replaced.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        name: str = "run",
        config: Mapping[str, Any] | None = None,
        overwrite: bool = False,
    ) -> None:
        self._path = None if path is None else Path(path)
        self._name = re.sub(r"[^\w.-]+", "-", name)
        self._config = dict(config or {})
        self._made = False
        self._overwrite = overwrite
        if self._path is not None and (self._path / MARKER).exists():
            self._require_overwrite()

    def _require_overwrite(self) -> None:
        if not self._overwrite:
            raise InputError(
                f"{self._path} already holds a run. Choose another folder, or pass --overwrite."
            )

    @property
    def path(self) -> Path:
        """The folder, which exists once this has been asked for."""
        if not self._made or self._path is None:
            try:
                self._path = self._path or self._claim_new()
                self._path.mkdir(parents=True, exist_ok=True)
                if (self._path / MARKER).exists():
                    self._require_overwrite()
                    for name in (METRICS, MODEL, RESULT, LOG):
                        (self._path / name).unlink(missing_ok=True)
            except OSError as error:
                raise InputError(
                    f"cannot make the run folder {error.filename}: {error.strerror}. "
                    "Choose another with --out."
                ) from error
            facts = {"format": "run", "version": FORMAT_VERSION, "config": self._config}
            write_file(self._path / MARKER, to_json(facts, indent=2).encode())
            self._made = True
        return self._path

    def _claim_new(self) -> Path:
        stem = f"{self._name}-{time.strftime('%Y%m%d-%H%M%S')}"
        Path("runs").mkdir(exist_ok=True)
        for attempt in itertools.count(1):
            path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
            try:
                path.mkdir()
            except FileExistsError:
                continue
            break
        return path

    def add_metrics(self, record: Mapping[str, Any]) -> None:
        """Append a line to metrics.jsonl. Rewriting the file would grow slower with each epoch."""
        path = self.path / METRICS
        try:
            with path.open("ab", buffering=0) as file:
                file.write(f"{to_json(record)}\n".encode())
        except OSError as error:
            raise MokoshError(f"cannot write {path}: {error.strerror}.") from error
