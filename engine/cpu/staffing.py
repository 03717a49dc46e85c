"""Decides how many threads run a tape, on a machine that other programs use too."""

WINDOW_SECONDS = 0.03  # several of the scheduler's time slices
RETRY_SECONDS = 1.5  # how long a measurement is believed
BUSY_SHARE = 0.8  # below this share of their cores, the threads are being kept waiting


class Staffing:
    """Threads that meet at barriers crawl when one of them has to share its core.

    So when they get much less processor time than they should, half as many are tried, and kept
    if they are quicker. The pieces of work stay the same, and so does every bit of the result.
    """

    def __init__(self, most: int) -> None:
        self.threads = self._most = most
        self._paces: dict[int, tuple[float, float]] = {}  # by threads: seconds a trip, and when
        self._trips, self._wall, self._processor = 0, 0.0, 0.0
        self._clock = 0.0

    def portion(self, trips: int) -> int:
        """How many of `trips` to run before reporting back."""
        if self._most == 1:
            return trips
        if self.threads in self._paces:
            return max(1, min(trips, int(WINDOW_SECONDS / self._paces[self.threads][0]) + 1))
        return min(trips, self._trips + 1)

    def report(self, trips: int, wall: float, processor: float) -> None:
        self._trips += trips
        self._wall += wall
        self._processor += processor
        if self._wall < WINDOW_SECONDS:
            return
        self._clock += self._wall
        pace = self._wall / self._trips
        crowded = self._processor < BUSY_SHARE * self._wall * self.threads
        self._paces[self.threads] = pace, self._clock
        self._trips, self._wall, self._processor = 0, 0.0, 0.0

        def promising(threads: int) -> bool:
            known, when = self._paces.get(threads, (0.0, 0.0))
            return known < pace or self._clock - when > RETRY_SECONDS

        more, fewer = min(2 * self.threads, self._most), -(-self.threads // 2)
        if crowded and fewer < self.threads and promising(fewer):
            self.threads = fewer
        elif more > self.threads and promising(more):
            self.threads = more
