"""Time the exam through each interface, beside its peers: `python -m Testing.benchmarks.speed --help`.

Needs the `dev` extra and `pip install --no-deps lungmask`, whose network is timed untrained. Linux or macOS.
"""

import importlib.util
import json
import os
import runpy
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import click
import numpy as np
import pydicom
import SimpleITK as sitk
import torch

import lungcad_core as lc
from lungcad_core.cli._shared import device_option
from lungcad_core.learning.devices import choose_device, choose_dtype
from lungcad_core.samples import DEMO_NODULE_LPS, demo_scan_path
from Testing.benchmarks.timing import against, cold_start, show, timed
from Testing.core.dicom_writer import build_datasets, write_series

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
SLICES = {"reading": (60, 300, 2000), "python": (60, 300, 2000), "command": (60, 600, 2000), "slicer": (300, 2000)}
"""Each part's scans, chosen to keep a run short."""
MAX_COMPRESSED_SLICES = 300


def resample_slices(scan, count):
    """The scan with `count` slices over the same length."""
    positions = np.linspace(0, len(scan.hu) - 1, count)
    hu = np.empty((count, *scan.hu.shape[1:]), np.int16)
    for index, (position, fraction) in enumerate(zip(positions, np.float32(positions % 1), strict=True)):
        hu[index] = np.rint(scan.hu[int(position)] * (1 - fraction) + scan.hu[int(np.ceil(position))] * fraction)
    details = lc.ScanDetails(thickness_mm=round(float(np.ptp(scan.positions_mm)) / (count - 1), 4))
    return replace(scan, hu=hu, origins_lps=scan.point_at(positions[:, None] * (1, 0, 0)), details=details)


def write_compressed(directory, scan):
    """As lossless JPEG, the commonest compression of CT. SimpleITK has the encoder."""
    directory.mkdir()
    for number, (dataset, plane) in enumerate(zip(build_datasets(scan), scan.hu, strict=True)):
        path = directory / f"{number}.dcm"
        sitk.WriteImage(sitk.GetImageFromArray(plane), str(path), useCompression=True, compressor="JPEG")
        encoded = pydicom.dcmread(path)
        dataset["PixelData"] = encoded["PixelData"]
        dataset.file_meta.TransferSyntaxUID = encoded.file_meta.TransferSyntaxUID
        dataset.save_as(path, enforce_file_format=True)
    return directory


@torch.inference_mode()
def time_lungmask_slice(device):
    """Its U-Net as it builds it, at 256 × 256: on its batch of 20 slices on a GPU, and on 3 on a CPU."""
    if not (package := importlib.util.find_spec("lungmask")):
        raise click.ClickException("The peer is missing. Run: pip install --no-deps lungmask")
    unet = runpy.run_path(str(Path(package.origin).with_name("resunet.py")))["UNet"]  # This file needs only torch.
    network = unet(n_classes=3, padding=True, depth=5, up_mode="upsample", batch_norm=True, residual=False)
    network = network.eval().to(device)
    batch = torch.rand(3 if device.type == "cpu" else 20, 1, 256, 256).to(device)
    return timed(lambda: network(batch).cpu(), 2) / len(batch)


def read_with_simpleitk(directory):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))


def time_reading(name, directory, repeats):
    lungcad_seconds, peer_seconds = (
        timed(partial(read, directory), repeats) for read in (lc.load_scan, read_with_simpleitk)
    )
    show(name, lungcad_seconds, against("SimpleITK", peer_seconds, lungcad_seconds))


@dataclass
class Run:
    """One method for each part. All but `time_reading` work in new processes, under `env`."""

    scan: lc.Scan
    point: str
    device: str
    slicer_python: str
    directory: Path
    per_slice: float
    env: dict = field(default_factory=dict)
    in_python: dict = field(default_factory=dict)
    """By the number of slices, the seconds that `time_python` measured."""

    def get_series(self, count):
        directory = self.directory / str(count)
        return (
            directory
            if directory.exists()
            else write_series(directory, resample_slices(self.scan, count), StudyDate="20200101")
        )

    def report_against_lungmask(self, name, count, seconds):
        show(f"{count} slices: {name}", seconds, against("lungmask's network", self.per_slice * count, seconds))

    def report_against_slice(self, name, count, seconds):
        show(f"{count} slices: {name}", seconds, against("one slice of lungmask", self.per_slice, seconds))

    def run_script(self, python, script, counts):
        """Each scan's size, and the seconds by name that the script prints for it."""
        command = [python, HERE / script, self.device, self.point, *map(self.get_series, counts)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=self.env) as child:
            yield from zip(counts, (json.loads(line) for line in child.stdout if line[0] == "{"), strict=False)
        if child.returncode:
            raise click.ClickException(f"{script} failed.")

    def time_reading(self, counts):
        for count in counts:
            kinds = {"DICOM": self.get_series(count)}
            if count <= MAX_COMPRESSED_SLICES:
                kinds["lossless JPEG"] = write_compressed(
                    self.directory / f"jpeg{count}", resample_slices(self.scan, count)
                )
            for kind, directory in kinds.items():
                time_reading(f"{count} slices: read {kind}", directory, 3 if count < 100 else 1)

    def time_python(self, counts):
        for count, seconds in self.run_script(sys.executable, "speed_in_python.py", counts):
            self.in_python[count] = seconds
            self.report_against_lungmask("read and analyse", count, seconds["read"] + seconds["analyse"])
            self.report_against_lungmask(
                "read, anatomy and map", count, seconds["read"] + seconds["anatomy"] + seconds["map"]
            )
            self.report_against_lungmask("anatomy and quality checks", count, seconds["anatomy"])
            self.report_against_slice("nodule click", count, seconds["click"])
            show(f"{count} slices: files and report", seconds["files"])
            dicom = seconds["files with DICOM"] - seconds["files"]
            show(f"{count} slices: DICOM SEG and SR", dicom, against("the analysis", seconds["analyse"], dicom))

    def time_command(self, counts):
        seconds, bare_gb = cold_start("-c", "import torch", env=self.env)
        show("Python imports torch", seconds, f"peak {bare_gb:.2f} GB")
        show("lungcad --help", cold_start("-m", "lungcad_core", "--help", env=self.env)[0])
        for count in counts:
            arguments = "-m", "lungcad_core", "analyse", self.get_series(count), "--device", self.device
            seconds, peak_gb = cold_start(*arguments, env=self.env)
            self.report_against_lungmask("lungcad analyse", count, seconds)
            print(f"  {f'{count} slices: peak memory beyond torch':48}{peak_gb - bare_gb:6.2f} GB", flush=True)

    def time_slicer(self, counts):
        for count, seconds in self.run_script(self.slicer_python, "speed_in_slicer.py", counts):
            self.report_against_slice("nodule click, to the filled card", count, seconds["click"])
            self.report_against_lungmask("anatomy and map, into the scene", count, seconds["first map"])
            work = self.in_python.get(count, {}).get("map")
            beside = against("the map in Python", work, seconds["second map"]) if work else ""
            show(f"{count} slices: the map as a second job", seconds["second map"], beside)
            show(f"{count} slices: a job with next to no work", seconds["empty job"])


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(SLICES))
@click.option("--slices", type=click.IntRange(min=20), multiple=True, help="A size for every part. May be repeated.")
@click.option("--scan", "path", type=click.Path(exists=True), help="Reslice this scan in place of the demo scan.")
@click.option("--at", "point", metavar="L,P,S", help="A nodule of --scan, to click on.")
@click.option("--slicer-python", metavar="FILE", help="The harness's Python. By default, that in .envs/slicer.")
@device_option
def main(parts, slices, path, point, slicer_python, device):
    """Time the PARTS, by default all. Where the device has bfloat16, they are timed with and without it."""
    if bool(path) != bool(point):
        raise click.UsageError("--scan and --at go together.")
    parts = [part for part in SLICES if part in (parts or SLICES)]
    chosen = choose_device(device)
    slicer_python = slicer_python or ROOT / ".envs/slicer/bin/python"
    if "slicer" in parts and not Path(slicer_python).exists():
        raise click.UsageError("The Slicer harness is not set up. Run `python run.py test`, or give --slicer-python.")
    print(f"LungCAD {lc.__version__}, torch {torch.__version__}, {chosen.type}, {torch.get_num_threads()} threads")
    per_slice = time_lungmask_slice(chosen)
    show("lungmask's network, one slice in float32", per_slice)
    scan = lc.load_scan(path or demo_scan_path()).axial
    point = point or ",".join(map(str, DEMO_NODULE_LPS))
    precisions = {"bfloat16": [ROOT]} if choose_dtype(chosen) == torch.bfloat16 else {}
    precisions["float32"] = [ROOT, HERE / "float32"]
    with tempfile.TemporaryDirectory() as directory:
        run = Run(scan, point, chosen.type, slicer_python, Path(directory), per_slice)
        if "reading" in parts:
            print("\nReading")
            run.time_reading(slices or SLICES["reading"])
            if path and Path(path).is_dir():  # A scanner's headers are several times as long as those written here.
                time_reading("The series given, as it is", path, 3)
        for precision, paths in precisions.items():
            run.env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
            for part in (part for part in parts if part != "reading"):
                print(f"\n{part.capitalize()}, in {precision}", flush=True)
                getattr(run, f"time_{part}")(slices or SLICES[part])


if __name__ == "__main__":
    main()
