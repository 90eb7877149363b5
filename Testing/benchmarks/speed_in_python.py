"""For speed.py: given a device, a point and DICOM series, print the seconds of each step as a JSON line for each."""

import json
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import lungcad_core as lc
from lungcad_core.anatomy.inspection import inspect_anatomy
from lungcad_core.ild.mapping import map_inspected
from Testing.benchmarks.timing import timed

device, point, *directories = sys.argv[1:]
point = tuple(map(float, point.split(",")))
models = lc.ModelSet(device)


def measure_steps(directory, scratch):
    seconds = {}

    def time_step(name, function, *arguments, **options):
        start = time.perf_counter()
        result = function(*arguments, **options)
        seconds[name] = time.perf_counter() - start
        return result

    scan = time_step("read", lc.load_scan, directory)
    exam = time_step("analyse", lc.analyse, scan, device=device)
    time_step("files", lc.write_exam, exam, scratch / "plain")
    # As a new object, which has not yet worked out its fingerprint.
    time_step("files with DICOM", lc.write_exam, replace(exam, scan=replace(exam.scan)), scratch / "dicom", dicom=True)
    del exam
    time_step("map", map_inspected, time_step("anatomy", inspect_anatomy, scan, models), models.pattern)
    return seconds | {"click": timed(lambda: lc.assess_nodule(scan, point, model=models.nodule), 5)}


with tempfile.TemporaryDirectory() as scratch:
    # The imports, and a GPU's choice of kernels, are not counted.
    lc.write_exam(lc.analyse(lc.load_scan(directories[0]), device=device), Path(scratch, "first"), dicom=True)
    for number, directory in enumerate(directories):
        print(json.dumps(measure_steps(directory, Path(scratch, str(number)))), flush=True)
