"""Loads Dask, with the settings that a master and its slaves need."""

import logging
from typing import Any

from mokosh.engine.extras import require

_SETTINGS = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,  # it would take the GIL from the steps
    "distributed.comm.compression": False,  # weights do not compress
    "distributed.admin.large-graph-warning-threshold": "1TB",
    # Each task is bound to its worker and nobody reads Dask's figures, so these only cost time.
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "10s",
}


def load_dask() -> Any:
    """`distributed`, with its own log silenced: what matters of it is reported in our words."""
    distributed = require("distributed", "cluster", "running on a cluster")
    dask_settings(_SETTINGS)
    for name in ("distributed", "tornado", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
    return distributed


def get_worker() -> Any:
    """That of the task in hand. Dask's settings stay as they are: the worker may be a user's."""
    return require("distributed", "cluster", "running on a cluster").get_worker()


def dask_settings(settings: dict[str, Any]) -> Any:
    """They hold from now on; or, if the result is used in a `with`, until that ends."""
    return require("dask", "cluster", "running on a cluster").config.set(settings)


def first_cause(error: BaseException) -> str:
    """Dask wraps each error in one that says only that something failed to start."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error) or type(error).__name__
