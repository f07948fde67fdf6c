"""Stand-ins for `check.run_named` that go wrong as a GPU can. Workers import them by name."""

import ctypes
import os
import signal
import time
from pathlib import Path

from pallas_te.cli.workers import Outcome

_context_is_lost = False


def run(name):
    """Does what the job's name says. After a sticky error, every later job of the process fails."""
    global _context_is_lost
    if name == "hang":
        ctypes.PyDLL(None).sleep(3600)  # It keeps the GIL, as a stuck driver call may.
    if name == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
    if name == "exit":
        os._exit(7)
    if name.startswith("note pid in "):
        Path(name.removeprefix("note pid in ")).write_text(str(os.getpid()))
        time.sleep(3600)
    _context_is_lost |= name == "sticky"
    return Outcome(float("inf"), "CUDA_ERROR_ILLEGAL_ADDRESS") if _context_is_lost else Outcome(0.0)


FAULTS = {"cast plain": "hang", "cast transposed": "segfault", "delayed cast one way": "sticky"}


def run_named(settings, name):
    """The real case, unless it is one of `FAULTS`."""
    from pallas_te.cli import check

    outcome = run(FAULTS.get(name.rsplit(" ", 2)[0], "fine"))
    return outcome if outcome.problem else check.run_named(settings, name)
