"""Work for the child process in test_background_jobs.py."""

import os
import time

import lungcad_core as lc


def threshold_scan(scan, above, progress):
    progress(0.5, "Half-way, 5 mm³")
    return {"mask": scan.hu > above, "count": (scan.hu > above).sum(), "scan": scan}


def report_forever(progress):
    while True:
        progress(0.25, str(os.getpid()))
        time.sleep(0.02)


def sleep_without_reporting(progress):
    progress(0.25, str(os.getpid()))
    time.sleep(1000)


def get_process_id(progress):
    return os.getpid()


def raise_gpu_error(progress):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def raise_user_error(progress):
    raise lc.LungCADError("No lung: choose a chest CT.")


def raise_memory_error(progress):
    raise MemoryError("too large")
