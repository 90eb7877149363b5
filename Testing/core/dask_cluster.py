"""A real `dask scheduler` and two `dask worker` processes, on loopback and without dashboards."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

TEST_DIRECTORY = Path(__file__).parent


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, "Timed out"
        time.sleep(0.05)


@contextmanager
def start_cluster(directory):
    """Yield the scheduler's address and the workers' processes. They have no nanny, so a killed one stays dead."""
    from distributed import Client

    scheduler_file = Path(directory, "scheduler.json")
    processes = []
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (TEST_DIRECTORY.parents[1], TEST_DIRECTORY)))}
    loopback_options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]

    def start_process(*arguments):
        with Path(directory, f"dask-{len(processes)}.log").open("wb") as log:
            command = [
                sys.executable,
                "-m",
                "dask",
                *arguments,
                *loopback_options,
                "--scheduler-file",
                str(scheduler_file),
            ]
            processes.append(subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log))

    try:
        start_process("scheduler", "--port", "0")
        for _ in range(2):
            start_process(
                "worker", "--nthreads", "1", "--no-nanny", "--memory-limit", "0", "--local-directory", str(directory)
            )
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().rstrip().endswith("}"))
        address = json.loads(scheduler_file.read_text())["address"]
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()
