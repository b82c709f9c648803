"""What every benchmark shares. A benchmark module has a `run()` that yields `Row`s."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

SHARED = Path(__file__).parents[2] / "shared" / "data"


@dataclass(frozen=True)
class Row:
    task: str
    seconds: float
    peer: str = ""
    peer_seconds: float | None = None
    peak_mb: float | None = None


def best_time(function, repeats=3):
    """The shortest wall time of a call, in seconds."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def whole_process(*arguments):
    """Wall seconds and peak megabytes of `python ARGUMENTS...`."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} ended with status {os.waitstatus_to_exitcode(status)}")
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def command_row(task, *arguments):
    seconds, peak_mb = whole_process("-m", "habitome", *arguments)
    return Row(task, seconds, peak_mb=peak_mb)
