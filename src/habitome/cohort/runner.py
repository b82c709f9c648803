"""One function over a cohort's lesions, here or on a Dask cluster. A lesion that fails stops no other."""

import logging
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import astuple, dataclass, replace
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
import pandas as pd

from habitome.cohort.kept import Kept, Summary, code_version, key_of
from habitome.cohort.manifest import Row, bulleted
from habitome.errors import InputError
from habitome.parallel import thread_count

Settings = TypeVar("Settings")

_MILLILITRES_AT_ONCE = 4000  # bounds memory: larger lesions run fewer at a time, each on more cores
_LESIONS_ON_CLUSTER = 256
_WAITING_PER_LANE = 8  # finished lesions may queue behind a slow one


@dataclass(frozen=True)
class Task(Generic[Settings]):
    """The rows of one lesion, and settings made of dataclasses, tuples, mappings, arrays, numbers and text."""

    rows: tuple[Row, ...]
    settings: Settings


@dataclass(frozen=True)
class Failure:
    subject: str
    lesion: str
    cause: str

    def __str__(self) -> str:
        name = self.subject if self.lesion in ("", "1") else f"{self.subject}, lesion {self.lesion}"
        return f"{name}: {self.cause}"


Function: TypeAlias = Callable[[Task[Any], int], Summary]
Attempt: TypeAlias = Callable[[Function, Task[Any], int], Summary | Failure]


def failure_table(failures: Iterable[Failure]) -> pd.DataFrame:
    """The content of failures.csv."""
    return pd.DataFrame(map(astuple, dict.fromkeys(failures)), columns=["subject", "lesion", "cause"])


def require_some(finished: int, failures: Iterable[Failure]) -> None:
    """Refuse, with every cause, if no lesion finished."""
    if not finished:
        raise InputError(f"No lesion can be used:{bulleted(map(str, failures))}")


class Runner:
    """Runs lesions on `jobs` cores or on the Dask `scheduler`, and keeps finished ones in the folder `keep`."""

    def __init__(self, jobs: int | None = None, scheduler: str | None = None, keep: str | Path | None = None) -> None:
        self.jobs = thread_count(jobs)
        self.scheduler = scheduler
        self.kept = None if keep is None else Kept(Path(keep))
        self.millilitres: dict[str, float] = {}  # by row digest; a survey fills it in, and cores are shared out by it
        self._said: set[str] = set()

    @classmethod
    @contextmanager
    def keeping(cls, jobs: int | None, scheduler: str | None, keep: str | Path | None) -> Iterator["Runner"]:
        """A runner for a stage that asks for a lesion more than once. Without `keep`, a temporary folder serves."""
        with TemporaryDirectory(ignore_cleanup_errors=True) if keep is None else nullcontext(keep) as kept:
            yield cls(jobs, scheduler, kept)

    def say_once(self, message: str) -> None:
        """Log a message, unless an earlier stage or fold has."""
        if message not in self._said:
            self._said.add(message)
            logging.getLogger(__name__).info(message)

    def map(
        self, function: Callable[[Task[Settings], int], Summary], tasks: Iterable[Task[Settings]], description: str
    ) -> Iterator[tuple[Task[Settings], Summary | Failure]]:
        """Each task, in order, with the result of `function(task, jobs)`, a module-level function."""
        tasks = list(tasks)
        stem = key_of([code_version(), function.__module__, function.__qualname__])
        keys = _keys(stem, tasks)
        fresh = [not (self.kept and self.kept.has(key)) for key in keys]
        sizes = [
            self.millilitres.get(task.rows[0].digest, 1.0) if new else 0 for task, new in zip(tasks, fresh, strict=True)
        ]
        lanes, shares = share_cores(self.jobs, sizes)
        with ExitStack() as stack:
            attempt: Attempt = _attempt
            if self.scheduler and any(fresh):
                attempt, lanes = stack.enter_context(_on_cluster(self.scheduler)), _LESIONS_ON_CLUSTER
            advance = stack.enter_context(_progress(description, len(tasks), shown=any(fresh)))
            pool = ThreadPoolExecutor(lanes)
            stack.callback(pool.shutdown, wait=False, cancel_futures=True)  # Ctrl-C does not wait for a large lesion
            waiting: deque[Future[Summary | Failure]] = deque()
            submitted = 0
            for task in tasks:
                while submitted < len(tasks) and len(waiting) < _WAITING_PER_LANE * lanes:
                    work = (function, tasks[submitted], shares[submitted], keys[submitted])
                    waiting.append(pool.submit(self._outcome, attempt, *work))
                    waiting[-1].add_done_callback(advance)
                    submitted += 1
                yield task, waiting.popleft().result()

    def _outcome(self, attempt: Attempt, function: Function, task: Task[Any], jobs: int, key: str) -> Summary | Failure:
        if problems := [row.problem for row in task.rows if row.problem]:
            return _failure(task, " ".join(dict.fromkeys(problems)))
        if self.kept and (summary := self.kept.read(key)) is not None:
            return summary
        outcome = attempt(function, task, jobs)
        if self.kept and not isinstance(outcome, Failure):
            self.kept.write(key, outcome)
        return outcome


def _keys(stem: str, tasks: Sequence[Task[Any]]) -> list[str]:
    distinct = {id(task.settings): task.settings for task in tasks}  # most tasks share theirs, which may be large
    settings_keys = {identity: key_of(settings) for identity, settings in distinct.items()}
    return [key_of([stem, replace(task, settings=settings_keys[id(task.settings)])]) for task in tasks]


def share_cores(jobs: int, sizes: Sequence[float]) -> tuple[int, list[int]]:
    """How many lesions run at once, and each one's threads: its share of the work that is left when it starts.

    >>> share_cores(4, [900, 1, 1, 1, 1, 1, 1])
    (4, [4, 1, 1, 1, 1, 2, 4])
    """
    lanes = min(jobs, max(2, int(_MILLILITRES_AT_ONCE / max([1.0, *sizes]))))
    left = list(accumulate(reversed(sizes)))[::-1]
    shares = [round(jobs * size / rest) if size else 0 for size, rest in zip(sizes, left, strict=True)]
    return lanes, [max(share, math.ceil(jobs / lanes)) for share in shares]


def _attempt(function: Function, task: Task[Any], jobs: int) -> Summary | Failure:
    try:
        summary = {name: np.asarray(value) for name, value in function(task, jobs).items()}
    except InputError as error:
        return _failure(task, str(error))
    except MemoryError:
        return _failure(task, "It does not fit in memory. Run again with fewer --jobs, or a larger --spacing.")
    except Exception as error:
        logging.getLogger(__name__).debug("%s failed", task.rows[0].name, exc_info=True)
        return _failure(task, f"{type(error).__name__}: {error}")
    if any(array.dtype.hasobject for array in summary.values()):
        raise TypeError(f"{function.__name__} returned Python objects, which cannot be kept.")
    return summary


def _failure(task: Task[Any], cause: str) -> Failure:
    return Failure(task.rows[0].subject, task.rows[0].lesion, " ".join(cause.split()))


def _attempt_as_worker(version: str, function: Function, task: Task[Any]) -> Summary | Failure:
    if version != code_version():
        raise InputError("A Dask worker has other versions of Habitome or its libraries. Use one environment for all.")
    return _attempt(function, task, 1)  # a worker fills its cores with lesions


@contextmanager
def _on_cluster(address: str) -> Iterator[Attempt]:
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise InputError("A scheduler needs Dask. Install it with: pip install distributed") from None
    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address} ({error}). Start one: dask scheduler") from None

    def attempt(function: Function, task: Task[Any], jobs: int) -> Summary | Failure:
        try:
            return client.submit(_attempt_as_worker, code_version(), function, task, pure=False).result()  # type: ignore[no-any-return]
        except KilledWorker:
            return _failure(task, "Every Dask worker that tried this lesion died. Give the workers more memory.")
        except CancelledError:
            raise InputError(f"The Dask scheduler at {address} was lost. Run the command again to continue.") from None

    try:
        if not client.nthreads():
            logging.getLogger(__name__).info(f"Waiting for workers to join {address}.")
        yield attempt
    finally:
        client.close()


@contextmanager
def _progress(description: str, total: int, *, shown: bool) -> Iterator[Callable[[object], None]]:
    if not (shown and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        bar = progress.add_task(escape(description), total=total)
        yield lambda _: progress.advance(bar)
