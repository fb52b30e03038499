"""Makes masks in a thread, which the step can leave behind if one of them does not end in time."""

import gc
import os
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from lockstep.ranks.sampling.grammar import MASK_TOO_COSTLY, MAX_MASK_SECONDS, GrammarError

POLL_SECONDS = 0.02
LOWEST_PRIORITY = 19

Job = TypeVar("Job")
Result = TypeVar("Result")


class MaskClock:
    """Holds one thread to the budget for each mask.

    It counts that thread's processor time, so the machine's load does not decide who fails.
    """

    def __init__(self) -> None:
        self._clock_id = time.pthread_getcpuclockid(threading.get_ident())
        self._began = time.thread_time()

    @property
    def is_over(self) -> bool:
        return time.clock_gettime(self._clock_id) - self._began > MAX_MASK_SECONDS

    def restart(self) -> None:
        self._began = time.thread_time()

    def check(self) -> None:
        """Raise if the work since the last call was over the budget."""
        if self.is_over:
            raise GrammarError(MASK_TOO_COSTLY)
        self.restart()


class MaskThread(Generic[Job, Result]):
    """A call of llguidance cannot be interrupted, and for a bad grammar it can take minutes."""

    def __init__(self, work: Callable[[Job, MaskClock], Result], jobs: list[Job]) -> None:
        self._work = work
        self._jobs = jobs
        self._thread = threading.Thread(target=self._run, name="masks", daemon=True)
        self._lock = threading.Lock()  # For all that follows.
        self._results: list[Result] = []
        self._clock: MaskClock | None = None  # While a job runs.
        self._abandoned = False
        self._error: BaseException | None = None

    def run(self) -> list[Result]:
        """Return the jobs' results. If some are missing, the first of those is stuck in a mask.

        The thread then finishes that mask at the lowest priority, and starts no other job.
        """
        collects = gc.isenabled()
        gc.disable()  # A collection in that thread would be charged to some innocent mask.
        try:
            self._thread.start()
            self._wait()
        finally:
            if collects:
                gc.enable()
        if self._error:
            raise self._error
        return self._results

    def _wait(self) -> None:
        while self._thread.is_alive() and not self._abandoned:
            self._thread.join(POLL_SECONDS)
            with self._lock:
                if self._clock and self._clock.is_over:
                    self._abandoned = True
                    os.setpriority(os.PRIO_PROCESS, self._thread.native_id or 0, LOWEST_PRIORITY)

    def _run(self) -> None:
        for job in self._jobs:
            clock = self._clock = MaskClock()
            try:
                result = self._work(job, clock)
            except BaseException as error:  # A bug, for the step's thread to raise.
                with self._lock:
                    self._clock, self._error = None, error
                return
            with self._lock:
                self._clock = None
                if self._abandoned:
                    return
                self._results.append(result)
