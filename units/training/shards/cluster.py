"""What the rounds need of an executor whose slaves have Stores."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mokosh.engine import JobUnit, Slave
from mokosh.engine.workflow.jobs import Executor

from .store import Request


class Cluster(Executor, ABC):
    """Its slaves take requests beside their jobs, from the master and from one another."""

    is_local = False

    @abstractmethod
    def serving(self) -> list[Slave]:
        """Those that are alive and answer, busy or not. One that joins anew is another Slave."""

    @abstractmethod
    def address(self, slave: Slave) -> str:
        """That by which the others reach it."""

    @abstractmethod
    def work_among(self, unit: JobUnit, slaves: Collection[Slave]) -> list[tuple[Any, Slave]]:
        """As `work`, with these slaves alone. Gives each merged job, and who did it.

        It gives up on the other jobs once none of these slaves can do them, and another is free.
        """

    @abstractmethod
    def ask(
        self, unit: JobUnit, requests: Mapping[Slave, Request], peers: Collection[Slave] = ()
    ) -> dict[Slave, Sequence[Any]] | None:
        """The replies of the slaves' Stores for `unit`; or None, if any of them has failed.

        After a failure, `serving` leaves out those of them, and of the `peers` that they were to
        turn to, that are dead or silent.
        """

    @abstractmethod
    def count_as_redone(self, jobs: int) -> None:
        """So many that were merged are to be done again."""

    @property
    @abstractmethod
    def deaths(self) -> int:
        """How many slaves have been lost."""
