"""One call of a step's function, in this process or on a Dask worker.

Whatever goes wrong becomes its cause.
"""

import inspect
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from habitome.errors import InputError
from habitome.versions import code_version

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cause:
    """What a call gives in place of a result."""

    text: str


Worker: TypeAlias = Callable[[Callable[..., Any], Sequence[object], int], Any]


def call_here(function: Callable[..., Any], arguments: Sequence[object], jobs: int) -> Any:
    threads = {"jobs": jobs} if "jobs" in inspect.signature(function).parameters else {}
    try:
        return function(*arguments, **threads)
    except InputError as error:
        return Cause(str(error))
    except MemoryError:
        return Cause(
            "It does not fit in memory. Run again with fewer --jobs, or a larger --spacing."
        )
    except Exception as error:
        log.debug("%s failed", function.__name__, exc_info=True)
        return Cause(f"{type(error).__name__}: {error}")


def _call_as_worker(version: str, function: Callable[..., Any], arguments: Sequence[object]) -> Any:
    if version != code_version(function.__module__):
        raise InputError(
            "A Dask worker has other versions of Habitome or its libraries. Use one environment "
            "for all."
        )
    return call_here(function, arguments, 1)  # a worker fills its cores with lesions


@contextmanager
def on_cluster(address: str) -> Iterator[Worker]:
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise InputError(
            "A scheduler needs Dask. Install it with: pip install distributed"
        ) from None
    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address} ({error}). Start one: dask scheduler"
        ) from None

    def call_there(function: Callable[..., Any], arguments: Sequence[object], jobs: int) -> Any:
        # As a partial the arguments are opaque to Dask, which would otherwise search them for its
        # own tasks.
        call = partial(_call_as_worker, code_version(function.__module__), function, arguments)
        try:
            return client.submit(call, pure=False).result()
        except KilledWorker:
            return Cause(
                "Every Dask worker that tried this lesion died. Give the workers more memory."
            )
        except CancelledError:
            raise InputError(
                f"The Dask scheduler at {address} was lost. Run the command again to continue."
            ) from None

    try:
        if not client.nthreads():
            log.info(f"Waiting for workers to join {address}.")
        with warnings.catch_warnings():
            # A prepared scan is sent once for each step.
            warnings.filterwarnings("ignore", "Sending large graph")
            yield call_there
    finally:
        client.close()
