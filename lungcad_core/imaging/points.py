"""Parsing typed points and Slicer markups."""

import json
import math
from pathlib import Path

from lungcad_core.errors import LungCADError
from lungcad_core.files import PathLike
from lungcad_core.imaging.scan import Point


def parse_point(text: str) -> Point:
    """Parse three numbers separated by commas, semicolons or spaces. With the last two, a comma is a decimal mark."""
    cleaned = text.strip().strip("()[]").replace("−", "-")
    parts = cleaned.split(";") if ";" in cleaned else cleaned.split(",") if cleaned.count(",") == 2 else cleaned.split()
    try:
        first, second, third = (float(part.strip().replace(",", ".")) for part in parts)
        if math.isfinite(first + second + third):
            return first, second, third
    except ValueError:
        pass
    raise LungCADError("This is not a point. Give three numbers, such as 56.4,86.3,-116.", detail=repr(text))


def convert_ras_to_lps(point: Point) -> Point:
    """Negate the first two coordinates. This also converts LPS to RAS."""
    return -point[0], -point[1], point[2]


def read_markups(path: PathLike) -> list[tuple[str, Point]]:
    """Return the label and LPS position of each placed point in a Slicer .mrk.json file."""
    points = []
    try:
        for markup in json.loads(Path(path).read_bytes())["markups"]:
            system = markup.get("coordinateSystem", "LPS")
            if system not in ("LPS", "RAS") or markup.get("coordinateUnits", "mm") not in ("mm", ["mm", "UCUM", "mm"]):
                raise ValueError("its points are not in LPS or RAS millimetres")
            if markup.get("type", "Fiducial") not in ("Fiducial", "ROI"):
                raise ValueError(f"it holds a {markup['type']}")
            for number, point in enumerate(markup.get("controlPoints", []), 1):
                status = point.get("positionStatus", "defined")
                if status in ("undefined", "preview", "missing"):
                    continue
                first, second, third = map(float, point["position"])
                position = (first, second, third)
                if status != "defined" or not math.isfinite(sum(position)):
                    raise ValueError(f"point {number} has the status {status!r} and the position {position}")
                points.append(
                    (str(point.get("label") or ""), position if system == "LPS" else convert_ras_to_lps(position))
                )
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise LungCADError("Cannot read points from the file. Save a point list as .mrk.json.", path, error) from error
    if not points:
        raise LungCADError("The file holds no placed point. Place the points in Slicer and save it again.", path)
    return points
