"""Holds Ctrl-C back while the scheduler's books are open, so that a run can go on afterwards."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Interrupts:
    """Ctrl-C takes effect at once inside a user's Python, and else at the next `check`."""

    def __init__(self) -> None:
        self._pending = False
        self._in_python = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        ours = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if ours:
            signal.signal(signal.SIGINT, self._on_signal)
        try:
            yield
        finally:
            if ours:
                signal.signal(signal.SIGINT, signal.default_int_handler)
        self.check()

    def _on_signal(self, number: int, frame: object) -> None:
        at_once, self._pending = self._in_python or self._pending, True
        if at_once:
            self.check()

    def check(self) -> None:
        if self._pending:
            self._pending = False
            raise KeyboardInterrupt

    def allowing(self, function: Callable[[], object]) -> None:
        self._in_python = True
        try:
            function()
        finally:
            self._in_python = False
