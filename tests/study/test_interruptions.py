"""Real processes, stopped part-way. Whatever happens, the tables are those of an undisturbed run."""

import json
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from habitome.synthetic import write_cohort

PATIENCE = 300  # seconds; only so that a fault cannot hang the suite


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    manifest = write_cohort(tmp_path_factory.mktemp("cohort"), 6, diameter=18)
    outcomes = ["--outcomes", manifest.with_name("outcomes.csv"), "--outcome", "recurrence"]
    outcomes += ["--repeats", 1]
    return ["study", manifest, *outcomes, "--clinical", "age", "site", "--features", "Mean,glcm_Id", "--habitats", 3]


@contextmanager
def started(*arguments, log=subprocess.PIPE):
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition, process):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.005)


def finished(process):
    errors = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 0, errors


def kept(folder):
    return list(folder.glob(".kept/*/[!.]*"))


def results(folder):
    files = [*folder.rglob("[!.]*.csv"), *folder.rglob("model.json"), *folder.rglob("[!.]*.nii.gz")]
    return {file.relative_to(folder): file.read_bytes() for file in files}


@pytest.fixture(scope="module")
def undisturbed(arguments, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    with started("habitome", *arguments, "-o", folder) as process:
        finished(process)
    assert len(results(folder)) > 20
    return folder


def test_killed_at_random_moments_damaged_and_restarted_twice_at_once(arguments, undisturbed, tmp_path):
    moments = sorted(random.Random(0).sample(range(1, len(kept(undisturbed))), 3))
    signs = [lambda count=count: len(kept(tmp_path)) >= count for count in moments]
    for sign in (*signs, (tmp_path / ".saving-habitome/new/screen/screen.csv").exists):
        with started("habitome", *arguments, "-o", tmp_path) as process:
            wait_for(sign, process)
    assert not (tmp_path / "report.html").exists()
    for file in kept(tmp_path)[::3]:
        file.write_bytes(file.read_bytes()[:-9])
    command = ("habitome", *arguments, "-o", tmp_path)
    with started(*command, "--jobs", 1) as first, started(*command) as second:
        finished(first)
        finished(second)
    assert results(tmp_path) == results(undisturbed)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send Ctrl-C to one process")
def test_ctrl_c_ends_the_run_with_advice(arguments, tmp_path):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    with started("habitome", *arguments, "-o", tmp_path) as process:
        signal.signal(signal.SIGINT, inherited)
        wait_for(lambda: len(kept(tmp_path)) >= 7, process)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=PATIENCE)[1]
    assert (process.returncode, errors.strip()) == (130, "Stopped. Run the same command again to continue.")


def test_a_dask_run_that_loses_a_busy_worker(arguments, undisturbed, tmp_path):
    distributed = pytest.importorskip("distributed")
    local = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    local += ("--scheduler-file", card := tmp_path / "scheduler.json")
    worker = ("distributed.cli.dask_worker", *local, "--no-nanny", "--nthreads", 1, "--local-directory", tmp_path)
    quiet = subprocess.DEVNULL
    with started("distributed.cli.dask_scheduler", *local, "--port", 0, log=quiet) as scheduler:
        wait_for(lambda: card.exists() and card.read_text().endswith("}"), scheduler)
        address = json.loads(card.read_text())["address"]
        with (
            started(*worker, log=quiet) as doomed,
            started("habitome", *arguments, "-o", tmp_path / "out", "--scheduler", address) as run,
            distributed.Client(address, set_as_default=False) as client,
        ):
            wait_for(lambda: len(kept(tmp_path / "out")) >= 7 and any(client.processing().values()), run)
            doomed.kill()
            with started(*worker, log=quiet):
                finished(run)
    assert results(tmp_path / "out") == results(undisturbed)


def test_an_address_that_is_none_is_refused(command, arguments, tmp_path):
    pytest.importorskip("distributed")
    refused = command(*arguments, "-o", tmp_path, "--scheduler", "nonsense://")
    assert (refused.returncode, "No Dask scheduler" in refused.stderr) == (2, True)
