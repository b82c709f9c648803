"""Per-lesion functions for the runner's tests. They lie in a module so that other processes can import them."""

import os
import time
from pathlib import Path

import numpy as np

from habitome.errors import InputError


def logged(task, jobs):
    """The size of the image's file. `settings` is a folder that gets a file for each call, and a factor."""
    log, factor = task.settings
    (Path(log) / f"{task.rows[0].subject}-{time.monotonic_ns()}").touch()
    return {"size": np.array(task.rows[0].image.stat().st_size * factor)}


def troubled(task, jobs):
    if task.rows[0].subject == "P001":
        raise InputError("It is\ntoo small.")
    return {"value": np.array(1 / (task.rows[0].subject != "P002"))}


def deadly_once(task, jobs):
    """Ends the worker that first meets P002."""
    marker = Path(task.settings)
    if task.rows[0].subject == "P002" and not marker.exists():
        marker.touch()
        os._exit(1)
    return {"size": np.array(task.rows[0].image.stat().st_size)}
