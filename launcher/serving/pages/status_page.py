"""The dashboard, which knows runs by their folders, and the same for one run while it lasts."""

import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from twisted.internet import reactor
from twisted.internet.threads import blockingCallFromThread

from mokosh.engine.display.page import Page
from mokosh.engine.runs.results import run_folders
from mokosh.engine.shell import join_command

from ...reports.facts import Facts, compared, name_of, run_facts, trusting
from ...reports.run_pages import View, overview_page, run_page
from ...reports.summaries import parts_of
from ..access import Access
from ..connection import Connection
from ..refusal import Refusal
from ..request import Request
from .site import PORT, Site

LINGER_SECONDS = 4.0  # an open page asks every three
MOST_HELD = 4  # requests of one client: a browser opens six connections, and needs some for news


class Dashboard(Site):
    """The pages and the JSON of the runs under `root`."""

    def __init__(self, root: Path, access: Access) -> None:
        self._root = root
        pages = {b"/": self._first_page, b"/run": self._run_page}
        super().__init__(pages, {b"/runs.json": self._rows, b"/run.json": self._facts}, access)

    def _rows(self, request: Request) -> Facts:
        return {"runs": compared(run_folders(self._root), self._root)}

    def _facts(self, request: Request) -> Facts:
        """A name is looked up among the runs that are there, and never taken as a path."""
        name, root = "".join(request.query("name")) or ".", self._root
        for run in run_folders(root):
            if run == root or name.startswith(name_of(run, root)):
                for folder in (run, *parts_of(run)):
                    if name_of(folder, root) == name:
                        with trusting(folder):
                            return run_facts(folder, root)
        raise Refusal(404, f'there is no run "{name}".')

    def _run_page(self, request: Request) -> Page:
        with trusting("the run's folder"):
            return run_page(self._facts(request), self._root, _view(request))

    def _first_page(self, request: Request) -> Page:
        if (runs := run_folders(self._root)) == [self._root]:
            return self._run_page(request)
        with trusting("a run's folder"):
            rows = compared(runs, self._root, brief=True)
            return overview_page(rows, self._root, _view(request))


def _view(request: Request) -> View:
    return View(request.query("pick"), "".join(request.query("sort")[:1]))


class RunDashboard(Dashboard):
    """The dashboard of a run in this process, which tells each open page how the run has ended.

    A browser slows the timers of a hidden tab, but not its requests. So a page asks for
    `?cards=&final=1` once, and that is held until the end.
    """

    def __init__(self, root: Path, access: Access) -> None:
        super().__init__(root, access)
        self.again = join_command(["mokosh", "dashboard", str(root)])
        self._held: dict[Connection, tuple[Callable[[Request], Page], Request]] = {}
        self._has_ended, self._unheld, self._seen_at = False, 0, -math.inf

    def answer_page(self, make: Callable[[Request], Page], request: Request) -> None:
        if not request.query("final"):
            self._seen_at = time.monotonic()
            self._unheld += not request.query("cards")  # a new page, which is about to ask
            super().answer_page(lambda x: make(x)._replace(again=self.again), request)
            return
        clients = [x.getClientAddress().host for _, x in self._held.values()]
        if not self._has_ended and clients.count(request.getClientAddress().host) >= MOST_HELD:
            raise Refusal(429, "too many pages wait for the end. Ask again.")
        self._unheld = max(0, self._unheld - 1)
        self._held[request.connection] = make, request
        if self._has_ended:
            self._answer_finally(make, request)

    def on_close(self, connection: Connection) -> None:
        self._held.pop(connection, None)

    def end(self) -> None:
        """The run's files are final."""
        self._has_ended = True
        for make, request in list(self._held.values()):
            self._answer_finally(make, request)

    def is_awaited(self) -> bool:
        """Whether a page that is open has yet to get its final cards."""
        is_recent = time.monotonic() - self._seen_at < LINGER_SECONDS
        return bool(self._held) or (self._unheld > 0 and is_recent)

    def _answer_finally(self, make: Callable[[Request], Page], request: Request) -> None:
        request.connection.persistent = False  # its closing says that all has been sent
        try:
            super().answer_page(make, request)
        except Refusal as refusal:
            request.answer(*refusal.as_answer())


class StatusPage:
    """--web-status"""

    def __init__(self, access: Access, port: int | None) -> None:
        self._access, self._port = access, port

    @contextmanager
    def showing(self, folder: Path) -> Iterator[str]:
        _start_reactor()
        server = RunDashboard(folder, self._access)
        url = blockingCallFromThread(reactor, server.listen, self._port, PORT)
        logging.getLogger("mokosh").info("status page: %s", url)
        try:
            yield url
        finally:
            latest = time.monotonic() + LINGER_SECONDS
            blockingCallFromThread(reactor, server.end)
            while server.is_awaited() and time.monotonic() < latest:
                time.sleep(0.02)
            logging.getLogger("mokosh").info("to see the page again: %s", server.again)
            blockingCallFromThread(reactor, server.listener.stopListening)


@functools.cache
def _start_reactor() -> None:
    """It can be started once in a process, and so is never stopped."""
    options = {"installSignalHandlers": False}
    threading.Thread(target=reactor.run, kwargs=options, name="mokosh-web", daemon=True).start()
