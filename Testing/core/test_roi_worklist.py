"""The worklist over many scans, and the commands that work through it."""

from types import SimpleNamespace

import numpy as np
import pytest
import roi_examples
from dicom_writer import write_series, write_volume
from roi_examples import CENTRE_LPS, create_small_scan, create_stub_session

import lungcad_core as lc
from lungcad_core.anatomy.names import LOBES
from lungcad_core.annotation.exam_sessions import SessionProvider
from lungcad_core.patterns import HONEYCOMBING

collection = roi_examples.collection


def test_a_worklist_knows_what_each_scan_lacks_and_stores_no_path(collection, tmp_path):
    paths = [tmp_path / f"Jane Doe {number}.nrrd" for number in range(4)]
    for seed, path in enumerate(paths[:3]):
        write_volume(path, create_small_scan(seed, slice_count=3))
    paths[3].write_text("no scan")
    worklist = lc.Worklist(collection, paths)
    assert [item.state for item in worklist.items()] == ["new"] * 4 and worklist.find_next_index() == 0
    first_scan = worklist.open_scan(0)
    for number, lobe in enumerate(LOBES):
        collection.add(first_scan, np.add(CENTRE_LPS, (number, 0, 0)), lobe)
    collection.add(worklist.open_scan(1), CENTRE_LPS, "RML")
    worklist.set_aside(2)
    with pytest.raises(lc.LungCADError):
        worklist.open_scan(3)
    assert [item.state for item in worklist.items()] == ["done", "open", "set aside", "unreadable"]
    assert [worklist.find_next_index(after) for after in (None, 3, 1)] == [1, 1, None]

    write_volume(paths[0], create_small_scan(9, slice_count=4))
    replaced_item, open_item, *_ = lc.Worklist(collection, paths).items()
    assert (replaced_item.state, open_item.lacking) == ("new", ("RUL", "RLL", "LUL", "LLL"))
    assert b"Jane" not in collection.path.read_bytes() and len(collection.rois()) == 6


def test_the_commands_read_a_directory_and_fill_its_lobes(collection, tmp_path, lungcad, monkeypatch):
    session = create_stub_session()
    session.patterns.labels[4, 80:140, 5:45] = HONEYCOMBING
    scan = session.scan
    directory = tmp_path / "scans"
    tags = {"PatientID": "P7", "StudyInstanceUID": "1.2.3"}
    write_series(directory / "a/thin", scan, SeriesInstanceUID="1.2.3.1", SeriesNumber=1, **tags)
    write_series(directory / "a/few", create_small_scan(0, 3), SeriesInstanceUID="1.2.3.2", SeriesNumber=2, **tags)
    write_volume(directory / "b.nrrd", create_small_scan(1))
    collection.add(scan, scan.point_at([0, 100, 50]), "RUL")
    result = lungcad("rois", "worklist", collection.path, directory, "--json")
    assert [item["lacking"] for item in result["scans"]] == [list(LOBES[1:]), list(LOBES)]
    assert result["next"] == str(directory / "a") and sum(map(len, result["counts"].values())) == 9

    def get_session(provider, loaded_scan, device, model):
        session_without_lungs = SimpleNamespace(inspect_scan=lambda: SimpleNamespace(anatomy=None))
        return session if loaded_scan.fingerprint == scan.fingerprint else session_without_lungs

    monkeypatch.setattr(SessionProvider, "get_session", get_session)
    command = ("rois", "propose", collection.path, directory)
    result = lungcad(*command, "--balance", "--quota", "1", "--site", "North", "--json")
    (counts,) = result["expected_counts"].values()
    assert len(result["rois"]) == 2 and counts["honeycombing"] == counts["normal"] == 1
    assert "b.nrrd" in result["notes"][0] and {roi.site for roi in collection.rois()} == {"North"}
    output = lungcad(*command, "--least-sure")
    assert "New ROIs: 2." in output and f"Next: {directory / 'b.nrrd'}" in output
    assert sorted(roi.lobe for roi in collection.rois(scan)) == sorted(LOBES)
    for options, message in (
        (("--model", "ild"), "need no model"),
        (("--quota", "5"), "Add --balance"),
        (("--balance", "--pattern", "normal"), "only one"),
        (("--pattern", "fibrosis"), "not a pattern"),
    ):
        assert message in lungcad(*command, *options, fails=True)
