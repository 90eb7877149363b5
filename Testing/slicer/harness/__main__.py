"""`python -m harness DIRECTORY...` starts with these module paths, as Slicer would, and runs each module's self-test.

It prints, as JSON, what had been imported while no package was installed yet, and where LungCAD was found.
"""

import json
import runpy
import sys
from pathlib import Path

import pytest

from . import TESTING, get_application

with get_application().run_session(sys.argv[1:]) as user:
    import slicer

    names = [file.stem for directory in sys.argv[1:] for file in sorted(Path(directory).glob("*.py"))]
    slicer.packaging.absent = {"torch"}
    for name in names:
        user.open_module(name)
    imported = sorted({name.partition(".")[0] for name in sys.modules})
    slicer.packaging.absent = set()
    user.open_module("SegmentEditor")
    from lungcad_slicer import jobs

    jobs.startWorker = lambda: None
    panel = user.open_module(names[0]).panel
    results = []
    panel.startJob("lungcad_slicer.surfaces:extract_meshes", {"masks": {}}, results.append)
    user.wait_until(lambda: panel.job is None)
    assert results == [{}], "The worker process does not start from these directories."

    from .in_process_job import InProcessJob

    jobs.Job = InProcessJob  # The self-tests' networks then run once, and in one process.
    runpy.run_path(str(TESTING / "core/network_cache.py"))["install_caches"](pytest.MonkeyPatch())
    for name in names:
        user.run_self_test(name)
    package_directories = [
        str(Path(sys.modules[name].__file__).parents[1]) for name in ("lungcad_core", "lungcad_slicer")
    ]
    print(json.dumps({"tested": names, "imported": imported, "package_directories": package_directories}))
