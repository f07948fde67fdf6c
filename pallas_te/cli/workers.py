"""Runs named jobs in processes of their own, so that a hang, a crash or a sticky CUDA error costs one job."""

import collections
import contextlib
import math
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import connection
from typing import NamedTuple

# A process keeps every program that it has compiled, and Linux limits its memory mappings.
_JOBS_PER_PROCESS = 25


class Outcome(NamedTuple):
    """How a job went: the largest share of its allowance that an output used, and what is wrong."""

    used: float
    problem: str | None = None


type Run = Callable[[str], Outcome]


class Ended(NamedTuple):
    """A job that is over."""

    name: str
    outcome: Outcome
    seconds: float


def run_here(run: Run, names: Iterable[str], on_start: Callable[[str], None]) -> Iterator[Ended]:
    """Runs each job in this process, with no protection."""
    for name in names:
        on_start(name)
        started = time.monotonic()
        yield Ended(name, run(name), time.monotonic() - started)


def run_apart(
    run: Run, names: Iterable[str], on_start: Callable[[str], None], processes: int, timeout: float
) -> Iterator[Ended]:
    """Starts the jobs in order, `processes` at a time, and yields each as it ends.

    `run` must be picklable. A process whose job had any problem is replaced, since its CUDA context may be lost.
    """
    waiting = collections.deque(names)
    idle: list[_Worker] = []
    busy: list[_Worker] = []
    try:
        while waiting or busy:
            while waiting and len(busy) < processes:
                busy.append(idle.pop() if idle else _Worker(run))
                on_start(waiting[0])
                busy[-1].start(waiting.popleft())
            deadline = min(worker.started for worker in busy) + timeout
            connection.wait([worker.pipe for worker in busy], max(deadline - time.monotonic(), 0))
            for worker in list(busy):
                if (ended := worker.poll(timeout)) is None:
                    continue
                busy.remove(worker)
                if ended.outcome.problem or worker.jobs == _JOBS_PER_PROCESS:
                    worker.kill()
                else:
                    idle.append(worker)
                yield ended
    finally:
        for worker in idle + busy:
            worker.kill()


class _Worker:
    def __init__(self, run: Run) -> None:
        context = multiprocessing.get_context("spawn")  # Neither JAX nor CUDA survives a fork.
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(run, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.name, self.started, self.jobs = "", 0.0, 0

    def start(self, name: str) -> None:
        self.name, self.started, self.jobs = name, time.monotonic(), self.jobs + 1
        with contextlib.suppress(OSError):  # If the process has died, `poll` says so.
            self.pipe.send(name)

    def poll(self, timeout: float) -> Ended | None:
        seconds = time.monotonic() - self.started
        if self.pipe.poll():
            try:
                return Ended(self.name, self.pipe.recv(), seconds)
            except (EOFError, OSError):
                problem = f"crashed: its process {self._how_it_ended()}"
        elif seconds >= timeout:
            problem = f"hung: no result after {timeout:g} s, so its process was killed"
        else:
            return None
        return Ended(self.name, Outcome(math.inf, problem), seconds)

    def _how_it_ended(self) -> str:
        self.process.join(5)
        status = self.process.exitcode or 0
        return f"got {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"

    def kill(self) -> None:
        self.process.kill()
        self.process.join(5)  # One that is stuck in the driver can outlast even SIGKILL.
        self.pipe.close()


def _serve(run: Run, pipe: connection.Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C too, and kills its workers.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(run(pipe.recv()))


def _exit_with_parent() -> None:
    """A hung kernel must not keep the GPU after the command has been killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
