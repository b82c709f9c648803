"""What every benchmark shares. A benchmark module has a `run()` that yields `Row`s."""

import resource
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
    """The shortest wall time of a call, in seconds. Calls are not repeated once five seconds have been spent."""
    times = []
    while len(times) < repeats and sum(times) < 5:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def whole_process(*arguments):
    """Wall seconds and peak megabytes of `python ARGUMENTS...`."""
    # A child's peak starts from its parent's size, so a small process stands between this one and it.
    watcher = subprocess.run([sys.executable, __file__, *map(str, arguments)], stdout=subprocess.PIPE, check=True)
    return tuple(map(float, watcher.stdout.split()))


def command_row(task, *arguments):
    seconds, peak_mb = whole_process("-m", "habitome", *arguments)
    return Row(task, seconds, peak_mb=peak_mb)


if __name__ == "__main__":
    start = time.perf_counter()
    subprocess.run([sys.executable, *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    print(time.perf_counter() - start, peak)
