"""Large scans, little memory and full disks. The limits are set with the `resource` module, so not on Windows."""

import gzip
import os
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from dicom_writer import reorient_scan, write_series, write_volume
from simulated_priors import crop_slices

import lungcad_core as lc
from lungcad_core.imaging.volume_files.images import read_volume


def run_with_limit(limit, amount, *arguments):
    """The command, in a process of its own under a resource limit."""
    code = (
        f"import resource; resource.setrlimit(resource.{limit}, ({amount}, {amount})); "
        "from lungcad_core.cli import main; main()"
    )
    command = [sys.executable, "-B", "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(lc.__file__).parent.parent)


@pytest.mark.parametrize(
    ("side", "length", "message"),
    [
        (1300, 10**6, "the limit is 2,000,000,000"),
        (1200, 10**6, "truncated"),
        (1000, 2 * 10**9 + 352, "memory ran out"),
    ],
)
def test_a_huge_scan_under_a_memory_cap_is_one_message(phantom, tmp_path, side, length, message):
    content = bytearray(write_volume(tmp_path / "huge.nii", phantom.scan).read_bytes()[:400])
    struct.pack_into("<3h", content, 42, side, side, side)
    (tmp_path / "huge.nii").write_bytes(content)
    os.truncate(tmp_path / "huge.nii", length)
    run = run_with_limit("RLIMIT_DATA", 2**30, "info", tmp_path / "huge.nii")
    assert run.returncode == 1 and message in run.stderr and "Traceback" not in run.stderr


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nrrd", "a.mha", "a.mhd"])
@pytest.mark.parametrize("compressed", [False, True])
def test_a_false_size_is_refused_before_memory_is_taken(phantom, tmp_path, name, compressed):
    path = tmp_path / name
    image = sitk.GetImageFromArray(phantom.scan.hu[40:51, :222, :333])
    sitk.WriteImage(image, path, compressed)
    if name == "a.nii.gz":
        content = bytearray(gzip.decompress(path.read_bytes()))
        struct.pack_into("<3h", content, 42, 1100, 1100, 1100)
        path.write_bytes(gzip.compress(content, compressed))
    else:
        path.write_bytes(path.read_bytes().replace(b"333 222 11", b"1100 1100 1100", 1))
    with pytest.raises(lc.LungCADError, match="claims more voxels than it holds"):
        lc.load_scan(path)


def test_a_large_mask_that_compresses_well_is_no_false_header(tmp_path):
    image = sitk.Image(512, 512, 520, sitk.sitkUInt8)
    for name in ("a.nii.gz", "a.nrrd", "a.mha"):
        sitk.WriteImage(image, tmp_path / name, True, 1)
        assert read_volume(tmp_path / name).values.shape == (520, 512, 512)


@pytest.mark.parametrize("spacing_mm", [(8, 8, 8), (40, 40, 2.5), (0.7, 40, 2.5)])
def test_pixels_too_coarse_for_lung_are_refused(phantom, spacing_mm):
    scan = lc.Scan.from_array(phantom.scan.hu[::8, ::8, ::8], spacing_mm)
    for analysis in (lc.map_patterns, lambda scan: lc.assess_nodule(scan, scan.point_at((6, 14, 11)))):
        with pytest.raises(lc.LungCADError, match="too coarse"):
            analysis(scan)


def test_a_full_disk_leaves_nothing_that_looks_whole(phantom, tmp_path):
    scan = write_volume(tmp_path / "scan.nii", crop_slices(phantom.scan, slice(54, 67)))
    output_directory = tmp_path / "Ergebnisse für 肺"
    run = run_with_limit("RLIMIT_FSIZE", 30_000, "nodule", scan, "--at", "88,112,150", "--out", output_directory)
    assert run.returncode == 1 and "Cannot write" in run.stderr and "too large" in run.stderr
    assert not list(output_directory.glob("*"))


def test_a_1024_matrix_gives_what_512_does(series, series_nodules):
    coarse = replace(series, hu=series.hu[68:84], origins_lps=series.origins_lps[68:84])
    shift = (coarse.row_step_lps + coarse.column_step_lps) / 4
    fine = lc.Scan(
        coarse.hu.repeat(2, 1).repeat(2, 2),
        coarse.origins_lps - shift,
        coarse.row_step_lps / 2,
        coarse.column_step_lps / 2,
    )
    first, second = (lc.map_patterns(scan).regions["lungs"] for scan in (coarse, fine))
    assert second.volume_ml == pytest.approx(first.volume_ml, rel=0.01)
    assert second.percent == pytest.approx(first.percent, abs=1.5)
    first, second = (lc.assess_nodule(scan, series_nodules[0]["point_lps"]) for scan in (coarse, fine))
    assert (second.volume_mm3, second.suspicion) == pytest.approx((first.volume_mm3, first.suspicion), rel=0.08)


def test_a_whole_body_scan_gives_what_its_chest_does(series):
    chest = lc.Scan.from_array(series.hu[::2, ::2, ::2], (1.64, 1.64, 5))
    below, above = (
        np.resize(part, (count, *part.shape[1:])) for part, count in ((chest.hu[:3], 260), (chest.hu[-3:], 60))
    )
    whole = lc.Scan.from_array(np.concatenate([below, chest.hu, above]), (1.64, 1.64, 5))
    assert lc.segment_lungs(whole)[260:-60].mean() == pytest.approx(lc.segment_lungs(chest).mean(), rel=0.01)


def test_a_patient_lying_prone_and_feet_first_has_the_same_result(phantom, tmp_path, lungcad):
    scan = replace(phantom.scan, hu=phantom.scan.hu[::4], origins_lps=phantom.scan.origins_lps[::4])
    turned = reorient_scan(scan, (0, 1, 2), (True, True, False))
    paths = write_series(tmp_path / "dicom", turned, PatientPosition="FFP"), write_volume(tmp_path / "a.mha", scan)
    first, second = (lungcad("ild", path, "--json")["patterns"]["regions"] for path in paths)
    assert first == second
