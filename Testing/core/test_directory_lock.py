"""Concurrent writers of one output directory take turns."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import lungcad_core as lc
from lungcad_core.output_staging import CHECKSUM_MANIFEST, lock_directory, stage_output_directory


def test_concurrent_writers_lose_no_update(tmp_path):
    counter_path = tmp_path / "output/counter"

    def increment_counter(_):
        with stage_output_directory(counter_path.parent) as staging_directory:
            count = int(counter_path.read_text()) if counter_path.exists() else 0
            (staging_directory / "counter").write_text(str(count + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_counter, range(40)))
    assert counter_path.read_text() == "40"
    assert {path.name for path in counter_path.parent.iterdir()} == {"counter", CHECKSUM_MANIFEST}


def test_another_process_is_refused_until_the_holder_is_killed(tmp_path):
    code = (
        "import sys\nfrom lungcad_core.output_staging import stage_output_directory\n"
        "with stage_output_directory(sys.argv[1]): print(flush=True); input()"
    )
    command = [sys.executable, "-c", code, str(tmp_path)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=Path(lc.__file__).parent.parent) as holder:
        holder.stdout.readline()
        with pytest.raises(lc.LungCADError, match="Another LungCAD run"), lock_directory(tmp_path, timeout_seconds=0):
            pass
        holder.kill()
    with lock_directory(tmp_path, timeout_seconds=0), stage_output_directory(tmp_path):
        pass
    assert [path.name for path in tmp_path.iterdir()] == [CHECKSUM_MANIFEST]
