"""What a user sees, and can export, of a scene that has just been opened."""

import json

from ild_reading import Radiologist, read_cells
from nodule_reading import Reader
from released_files import compute_checksum, read_voxels


def query_nodule_scene(app, path, output_directory):
    reader = Reader(app)
    app.load_scene(path)
    app.select_item(reader.panel.header.volumeSelector, "Chest")
    result = reader.export_exam(output_directory)
    nodules = result["nodules"]
    return {
        "model": reader.ui.modelBox.currentText,
        "nodules": nodules,
        "gone": result["prior"]["gone"],
        "listed_diameters": sorted(row["mm"] for row in reader.cells),
        "markers_ras": [reader.get_marker_ras(row).tolist() for row in range(len(nodules))],
        "outlines": compute_checksum(read_voxels(next(output_directory.glob("*/nodules.seg.nrrd")))),
    }


def query_ild_scene(app, path, output_directory):
    user = Radiologist(app)
    app.load_scene(path)
    app.select_item(user.panel.header.volumeSelector, "Chest")
    user.open_tab("Classify")
    shares = read_cells(user.ui.mapTable)
    chart = [""] * len(shares[0])  # In 0.1.0 the chart was the table's first row.
    answers = {"model": user.ui.modelBox.currentText, "shares": [chart, *shares]}
    user.click_and_wait(user.ui.exportButton, output_directory)
    (directory,) = output_directory.glob("lungcad-ild-*")
    answers["patterns"] = json.loads((directory / "result.json").read_bytes())["patterns"]
    answers["labels"] = {
        name: compute_checksum(read_voxels(directory / f"{name}.seg.nrrd")) for name in ("patterns", "lobes")
    }
    user.open_tab("Place")
    return answers | {"squares_ras": sorted(centre.tolist() for centre in user.get_roi_centres().values())}
