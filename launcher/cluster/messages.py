"""Carries requests to the slaves' Stores, from the master and from one slave to another.

They go over Dask's own connections, so with its TLS and on no further port, but they are no tasks:
the scheduler knows nothing of them. A message is plain values and bytes, and never a pickle.
"""

import asyncio
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from mokosh.engine.extras import require
from mokosh.units.training.shards.store import Missing, Request, Store

Reply = Mapping[str, Any]
"""It has "data"; or a "failure" of a connection; or the "traceback" of a fault."""

HANDLER = "mokosh"
_BYTES_ONLY = ["dask"]  # of Dask's serializers

_stores: dict[tuple[str, str, str], Store] = {}  # by the master, the worker and the unit


class Messenger:
    """The master's end.

    Args:
        master: Its id.
        direct: Whether it can connect to the workers. If not, the scheduler passes messages on.
    """

    def __init__(self, client: Any, master: str, *, direct: bool) -> None:
        self._client, self._master, self._direct = client, master, direct

    def send(self, address: str, path: str | None, request: Request) -> Future[Reply]:
        """To the Store of the unit at `path`. With no path, it is a ping."""
        sending = self._send(address, _message(self._master, path, request))
        return asyncio.run_coroutine_threadsafe(sending, self._client.loop.asyncio_loop)

    async def _send(self, address: str, message: dict[str, Any]) -> Reply:
        reply: Reply
        try:
            if self._direct:
                reply = await _call(self._client.rpc, address, message)
            else:
                reply = await self._client.scheduler.proxy(
                    msg={"op": HANDLER, **message}, worker=address, serializers=_BYTES_ONLY
                )
        except Exception as error:
            reply = {"failure": repr(error)}
        return reply


def listen(worker: Any) -> None:
    """Have one of Dask's workers take messages."""

    async def handle(master: str, path: str | None, request: Request) -> Reply:
        return await _serve(worker.address, master, path, request)

    worker.handlers[HANDLER] = handle  # Dask reads its name, so no partial will do


def open_store(worker: Any, master: str, path: str, patience: float) -> Store:
    """That of a unit on a worker. It waits `patience` seconds for each message of a peer."""

    async def ask_peer(address: str, request: Request) -> Sequence[Any]:
        async with asyncio.timeout(patience):
            reply = await _call(worker.rpc, address, _message(master, path, request))
        if "data" not in reply:
            raise ConnectionError(f"{address} answers {reply}")
        return list(reply["data"])

    store = _stores[master, worker.address, path] = Store(worker.address, ask_peer)
    return store


def close_stores(master: str) -> None:
    for key in [key for key in list(_stores) if key[0] == master]:
        _stores.pop(key, None)


async def _call(pool: Any, address: str, message: Mapping[str, Any]) -> Reply:
    reply: Reply = await getattr(pool(address), HANDLER)(serializers=_BYTES_ONLY, **message)
    return reply


async def _serve(address: str, master: str, path: str | None, request: Request) -> Reply:
    if path is None:
        return {"data": []}
    try:
        return {"data": _framed(await _stores[master, address, path].serve(request))}
    except (OSError, Missing) as error:
        return {"failure": repr(error)}
    except Exception:
        return {"traceback": traceback.format_exc().rstrip()}


def _message(master: str, path: str | None, request: Request) -> dict[str, Any]:
    if "data" in request:
        request = request | {"data": _framed(request["data"])}
    return {"master": master, "path": path, "request": request}


def _framed(arrays: Sequence[Any]) -> list[Any]:
    """So that Dask sends their bytes as they lie."""
    protocol = require("distributed.protocol", "cluster", "running on a cluster")
    return [protocol.to_serialize(array.view("u1").data) for array in arrays]
