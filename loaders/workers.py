"""Work on threads, ahead of whoever needs it, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

MOST_WORKERS = 256

A = TypeVar("A")
B = TypeVar("B")


def ahead(function: Callable[[A], B], items: Iterable[A], workers: int) -> Iterator[B]:
    """`map`, in order, with at most twice `workers` results waiting. With none, it is `map`.

    Threads suffice, since decoders, numpy and the training step all let go of the GIL; and
    unlike processes they need no pickling, no copying, and no fork.
    """
    if not workers:
        yield from map(function, items)
        return
    pool, waiting = ThreadPoolExecutor(workers, "mokosh-loader"), deque[Future[B]]()
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > 2 * workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
