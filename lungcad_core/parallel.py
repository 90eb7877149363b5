"""Running independent tasks on this machine's threads or processes, or on a Dask cluster."""

import ipaddress
import logging
import os
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from lungcad_core.errors import LungCADError
from lungcad_core.version import __version__

LOST = "The worker process ended abruptly, most often for lack of memory. Run fewer jobs at once."
CONNECT_TIMEOUT_SECONDS = 10
MAX_THREAD_COUNT = 8
_WORKER_LOCK = threading.Lock()


def run_tasks[Task, Result](
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    jobs: int | None = None,
    scheduler: str | None = None,
    if_lost: Callable[[Task], Result] | None = None,
    insecure: bool = False,
) -> Iterator[Result]:
    """Yield `function(task)` for each task, in the order in which they finish.

    They run on `jobs` local processes, by default one per core, or on the Dask cluster at the address `scheduler`.
    The function must be importable there, and paths in tasks absolute. An error in a task stops the run and is
    raised here. So is the death of a task's process, unless `if_lost(task)` gives a substitute result.
    Unless `insecure`, a scheduler on another machine must use TLS.
    """
    from joblib import cpu_count

    check_scheduler(scheduler, insecure)
    tasks = list(tasks)
    if jobs is not None and jobs < 1:
        raise LungCADError(f"{jobs} is not a number of jobs. Give 1 or more.")
    jobs = min(jobs or cpu_count(only_physical_cores=True), len(tasks))
    if scheduler and tasks:
        yield from _run_on_cluster(function, tasks, scheduler, if_lost or _raise_worker_lost)
    elif len(tasks) <= 1 or (jobs == 1 and if_lost is None):
        yield from map(function, tasks)
    else:
        yield from _run_on_processes(function, tasks, jobs, if_lost or _raise_worker_lost)


def run_in_threads[Result](calls: Iterable[Callable[[], Result]]) -> Iterator[Result]:
    """Yield the result of each call in order, with a bounded number in flight. For work that releases the GIL.

    There is a thread for each core, or OMP_NUM_THREADS of them, which `run_tasks` sets to divide the cores.
    """
    thread_setting = os.environ.get("OMP_NUM_THREADS", "")
    threads = min(max(int(thread_setting), 1) if thread_setting.isdecimal() else os.cpu_count() or 1, MAX_THREAD_COUNT)
    running: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for call in calls:
            running.append(pool.submit(call))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def check_scheduler(scheduler: str | None, insecure: bool = False) -> None:
    """Refuse an unencrypted connection that would leave this machine. The address is not resolved."""
    if not scheduler:
        return
    try:
        from distributed.comm.addressing import parse_address, parse_host_port
    except ImportError as error:
        raise LungCADError("A cluster needs Dask. In LungCAD's folder, run: pip install '.[cluster]'") from error
    scheme, location = parse_address(scheduler)  # Without a scheme, Dask's settings give one.
    if insecure or scheme in ("tls", "wss", "inproc"):
        return
    with suppress(ValueError):
        host = parse_host_port(location, 8786)[0]
        if host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback:
            return
    raise LungCADError(
        f"{scheduler} is not this machine's loopback address, and without TLS anyone on the network could read "
        "patients' paths and results. Use a tls:// address or, on a network that you trust, add --insecure "
        "(in Python, insecure=True)."
    )


def _start_parent_watchdog(child_pipe: Any) -> None:
    """Exit when the parent's end of the pipe closes, which happens however the parent terminates."""

    def wait_for_parent() -> None:
        with suppress(EOFError, OSError):
            child_pipe.recv_bytes()
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


def _raise_worker_lost(task: object) -> Any:
    raise LungCADError(LOST)


def _run_on_processes[Task, Result](
    function: Callable[[Task], Result], tasks: list[Task], jobs: int, if_lost: Callable[[Task], Result]
) -> Iterator[Result]:
    from joblib import cpu_count
    from joblib.externals.loky import ProcessPoolExecutor

    # loky replaces a process that has grown by 300 MB, as after a large scan. No task is lost, so it is silent.
    warnings.filterwarnings("ignore", "A worker stopped while some jobs were given")
    thread_setting = str(max(cpu_count(only_physical_cores=True) // jobs, 1))
    names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS")
    threads = {name: os.environ.get(name, thread_setting) for name in names}
    child_pipe, parent_pipe = Pipe(duplex=False)

    def create_pool() -> Any:
        # A process that dies breaks its whole pool. With one process in each, the failed task is known.
        return ProcessPoolExecutor(
            1, timeout=60, env=threads, initializer=_start_parent_watchdog, initargs=(child_pipe,)
        )

    waiting = tasks[::-1]
    idle = [create_pool() for _ in range(jobs)]
    running: dict[Future, tuple[Task, Any]] = {}
    try:
        while waiting or running:
            while waiting and idle:
                task = waiting.pop()
                pool = idle.pop()
                running[pool.submit(function, task)] = task, pool
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                task, pool = running.pop(future)
                is_lost = isinstance(future.exception(), BrokenExecutor)
                idle.append(create_pool() if is_lost else pool)
                yield if_lost(task) if is_lost else future.result()
    finally:
        for _, pool in running.values():
            pool.shutdown(kill_workers=True)
        for pool in idle:
            pool.shutdown()
        parent_pipe.close()
        child_pipe.close()


def _run_on_cluster[Task, Result](
    function: Callable[[Task], Result], tasks: list[Task], scheduler: str, if_lost: Callable[[Task], Result]
) -> Iterator[Result]:
    from distributed import Client, KilledWorker, as_completed

    try:
        client = Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise LungCADError(f"Cannot reach a Dask scheduler at {scheduler}. Check the address.", detail=error) from error
    with client:
        if not client.nthreads():
            logging.getLogger(__name__).warning("The cluster has no workers yet. Waiting for one to join.")
        running = {
            client.submit(_run_exclusively, _Call(function, task), __version__, pure=False): task for task in tasks
        }
        for future in as_completed(running, loop=client.loop):
            task = running.pop(future)
            if future.cancelled():
                raise LungCADError(f"The Dask scheduler at {scheduler} went away. Start it, and run this again.")
            try:
                result = future.result()
            except KilledWorker:  # Dask has by now tried the task on several workers.
                result = if_lost(task)
            future.release()
            yield result


class _Call:
    """Hides a task from Dask, which would traverse its tuples and dataclasses for task graphs."""

    def __init__(self, function: Callable[[Any], Any], task: Any) -> None:
        self.function = function
        self.task = task


def _run_exclusively(call: _Call, version: str) -> Any:
    """Serialise the tasks on a worker's threads, since random seeds and warning filters are per process."""
    if version != __version__:
        raise LungCADError(f"A worker has LungCAD {__version__}, and this machine {version}. Install the same on all.")
    with _WORKER_LOCK:
        return call.function(call.task)
