"""Tasks on local processes. The cluster is tried with real work in test_batch.py."""

import os
import socket
import subprocess
import sys

import psutil
import pytest
from dask_cluster import wait_until

import lungcad_core as lc
from lungcad_core import parallel
from lungcad_core.parallel import run_tasks


def compute_square(number):
    if number == 3:
        os._exit(1)
    if number < 0:
        raise lc.NoLungError("negative")
    return number**2, os.getpid()


def test_one_job_stays_in_this_process():
    assert list(run_tasks(compute_square, [1, 2], jobs=1)) == [(1, os.getpid()), (4, os.getpid())]


def test_a_process_that_dies_costs_only_its_own_task():
    results = dict(run_tasks(compute_square, range(6), jobs=2, if_lost=lambda number: (-number, None)))
    assert sorted(results) == [-3, 0, 1, 4, 16, 25]
    assert os.getpid() not in results.values()


@pytest.mark.parametrize(
    ("task", "error", "message"), [(-1, lc.NoLungError, "negative"), (3, lc.LungCADError, "abruptly")]
)
def test_errors_reach_the_caller(task, error, message):
    with pytest.raises(error, match=message):
        list(run_tasks(compute_square, [1, task], jobs=2))


def test_a_scheduler_that_does_not_answer_is_named(monkeypatch):
    monkeypatch.setattr(parallel, "CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as silent_socket:
        silent_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent_socket.getsockname()[1]}"
        with pytest.raises(lc.LungCADError, match=f"Cannot reach a Dask scheduler at {address}"):
            list(run_tasks(compute_square, [1], scheduler=address))


@pytest.fixture
def no_connection(monkeypatch):
    """Stands in for Dask's client, so that no address is ever looked up or reached."""

    def create_client(*arguments, **options):
        raise ConnectionRefusedError

    monkeypatch.setattr("distributed.Client", create_client)


@pytest.mark.parametrize(
    ("address", "insecure", "refused"),
    [
        ("tcp://head.invalid:8786", False, True),
        ("192.0.2.1:8786", False, True),
        ("ws://127.0.0.1.invalid:8786", False, True),
        ("tcp://head.invalid:8786", True, False),
        ("tls://head.invalid:8786", False, False),
        ("localhost:8786", False, False),
        ("tcp://[::1]:8786", False, False),
    ],
)
def test_a_remote_scheduler_needs_tls_unless_the_user_insists(no_connection, address, insecure, refused):
    with pytest.raises(lc.LungCADError, match="without TLS" if refused else "Cannot reach"):
        list(run_tasks(compute_square, [1], scheduler=address, **({"insecure": True} if insecure else {})))


def test_a_cohort_refuses_such_a_scheduler_before_it_writes(no_connection, lungcad, tmp_path):
    arguments = "batch", tmp_path / "a.nii", "--out", tmp_path / "out", "--scheduler", "head.invalid:8786"
    assert "--insecure" in lungcad(*arguments, fails=True) and not any(tmp_path.iterdir())
    assert "Cannot reach" in lungcad(*arguments, "--insecure", fails=True)


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_workers_end_with_their_parent(tmp_path, ending):
    code = f"""
import os, pathlib, time
from lungcad_core.parallel import run_tasks
list(run_tasks(lambda _: [pathlib.Path({str(tmp_path)!r}, str(os.getpid())).touch(), time.sleep(60)], [1, 2], jobs=2))
"""
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL) as parent:
        try:
            wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
            workers = [psutil.Process(int(file.name)) for file in tmp_path.iterdir()]
        finally:
            getattr(parent, ending)()
    alive = [process for process in psutil.wait_procs(workers, 5)[1] if process.status() != psutil.STATUS_ZOMBIE]
    for worker in alive:
        worker.kill()
    assert not alive
