"""The whole-lung pattern map."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from lungcad_core.anatomy.names import AIRWAY
from lungcad_core.errors import LungCADError, NoLungError
from lungcad_core.ild.distribution import Distribution, describe_distribution
from lungcad_core.ild.quantification import Region
from lungcad_core.ild.region_statistics import RegionCounter
from lungcad_core.imaging.boxes import Box, find_bounding_box
from lungcad_core.imaging.description import Flag, describe_scan_limits
from lungcad_core.imaging.label_arrays import copy_labels
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.models import ModelChoice, load_model
from lungcad_core.patterns import PATTERNS
from lungcad_core.progress import Progress, ignore_progress, scale_progress

if TYPE_CHECKING:
    from lungcad_core.anatomy.inspection import Inspection, Mask
    from lungcad_core.ild.model import ClassifiesPatterns

CHEST_WALL_HU = 40
PROGRESS_MESSAGE = "Mapping patterns"
REPAINTED_NOTE = "The pattern map was repainted by hand."


@dataclass(frozen=True, eq=False)
class PatternMap:
    """Each voxel's pattern, side and lobe, as arrays like `scan.hu`, and the quantities that follow."""

    labels: np.ndarray = field(repr=False)
    lungs: np.ndarray = field(repr=False)
    lobes: np.ndarray | None = field(repr=False)
    regions: dict[str, Region] = field(repr=False)
    """By name: lungs, right, left, peel and core; with whole lungs, also each lobe, upper, middle and lower."""
    notes: tuple[str, ...]
    model: dict[str, Any]
    anatomy: dict[str, Any]
    """The `sources` and `fissures` of `Anatomy`, and `airway_ml`: the lumen, trachea included."""
    quality: tuple[Flag, ...] = ()
    """The scan's flags, whose messages also lead `notes`."""
    trees: np.ndarray | None = field(default=None, repr=False)
    """As in `Anatomy`."""
    repainted: np.ndarray | None = field(default=None, repr=False)
    """True where a reader changed the pattern. None if nobody has."""
    excluded_lesions: tuple[tuple[Box, np.ndarray], ...] | None = field(default=None, repr=False)
    """The box and mask of each nodule or mass that the patterns' figures leave out. None if none was looked for."""

    @property
    def percent(self) -> dict[str, float]:
        """Each pattern's share of both lungs."""
        return self.regions["lungs"].percent

    @property
    def zones(self) -> np.ndarray:
        """The lobes or, without them, the lungs."""
        return self.lungs if self.lobes is None else self.lobes

    @property
    def distribution(self) -> dict[str, Distribution]:
        """Where each pattern lies, and "fibrosis"."""
        return describe_distribution(self.regions)

    def render_labels(self) -> np.ndarray:
        """Return `labels` with 0 in the excluded lesions, so that they match the figures."""
        if not self.excluded_lesions:
            return self.labels
        labels = copy_labels(self.labels)
        for box, mask in self.excluded_lesions:
            labels[box][mask] = 0
        return labels

    def to_dict(self) -> dict[str, Any]:
        """All but the arrays, as JSON values."""
        regions = {name: asdict(region) for name, region in self.regions.items()}
        return {
            "percent": self.percent,
            "regions": regions,
            "distribution": {name: asdict(distribution) for name, distribution in self.distribution.items()},
            "excluded_lesion_count": None if self.excluded_lesions is None else len(self.excluded_lesions),
            "notes": self.notes,
            "model": self.model,
            "anatomy": self.anatomy,
        }


def map_patterns(
    scan: Scan,
    lung_mask: Mask | None = None,
    lobes: Mask | None = None,
    model: ModelChoice[ClassifiesPatterns] = None,
    progress: Progress = ignore_progress,
    device: str = "auto",
) -> PatternMap:
    """Label every lung voxel with a pattern, and quantify them by region. To cancel, raise from `progress`.

    `lung_mask` and `lobes` replace ours: each is an array like `scan.hu`, or a file on any grid.
    """
    # Imported here, since showing or editing a map must not load torch.
    from lungcad_core.anatomy.inspection import inspect_chest

    loaded_model = load_model(model, "ild", device)
    inspection = inspect_chest(scan, lung_mask, lobes, device, scale_progress(progress, 0, 0.25))
    return map_inspected(inspection, loaded_model, scale_progress(progress, 0.25, 1))


def map_inspected(
    inspection: Inspection,
    model: ClassifiesPatterns,
    progress: Progress = ignore_progress,
    previous: PatternMap | None = None,
) -> PatternMap:
    """Return the pattern map of a scan whose anatomy has been segmented and checked.

    What a reader has repainted on its `previous` map is preserved.
    """
    scan = inspection.scan
    anatomy = inspection.anatomy
    if anatomy is None:
        raise NoLungError("This CT shows no lung that LungCAD can find. Give a chest CT, or your own lung mask.")
    if unknown_classes := set(model.card.classes) - set(PATTERNS):
        raise LungCADError(
            f"{model.card.name} tells {', '.join(sorted(unknown_classes))} apart. Choose a model of the six patterns."
        )
    zones = anatomy.lungs if anatomy.lobes is None else anatomy.lobes
    labels = _label_lungs(scan, zones, anatomy.trees, inspection.free_air, model, scale_progress(progress, 0, 0.9))
    repainted = None
    if previous and previous.repainted is not None:
        repainted = previous.repainted & (zones > 0)
        labels[repainted] = previous.labels[repainted]
    counter = RegionCounter(scan, labels, zones, anatomy.trees)
    regions = counter.compute_regions(anatomy.lobes is not None, inspection.whole)
    if "lungs" not in regions:
        raise NoLungError("The lung mask holds no lung tissue. Check that it was drawn on this scan.")
    notes = list(dict.fromkeys([*(flag.message for flag in inspection.flags), *describe_scan_limits(scan)]))
    if estimated := [name for name, status in anatomy.fissures.items() if status == "estimated"]:
        notes.append(f"Not seen, and so estimated from the lung's shape: the {' and the '.join(estimated)} fissure.")
    if repainted is not None:
        notes.append(REPAINTED_NOTE)
    airway_ml = None if anatomy.trees is None else _measure_airway_ml(scan, anatomy.trees)
    progress(1, PROGRESS_MESSAGE)
    return PatternMap(
        labels=labels,
        lungs=anatomy.lungs,
        lobes=anatomy.lobes,
        regions=regions,
        notes=tuple(notes),
        model=model.card.create_stamp(),
        anatomy=anatomy.sources | {"fissures": anatomy.fissures, "airway_ml": airway_ml},
        quality=inspection.flags,
        trees=anatomy.trees,
        repainted=repainted,
    )


def _label_lungs(
    scan: Scan,
    zones: np.ndarray,
    trees: np.ndarray | None,
    pleural_air: np.ndarray | None,
    model: ClassifiesPatterns,
    progress: Progress,
) -> np.ndarray:
    """Return the label values within `zones` and outside `trees`. All arrays are like `scan.hu`."""
    # Imported here, since showing or editing a map must not load torch.
    from lungcad_core.ild.slabs import add_wall_margin, label_slabs

    axial = scan.axial
    box = add_wall_margin(find_bounding_box(scan.to_axial(zones)), axial.pixel_mm)
    hu = axial.hu[box]
    if pleural_air is not None:  # Beside air, normal lung would be labelled emphysema.
        hu = np.where(scan.to_axial(pleural_air)[box], np.int16(CHEST_WALL_HU), hu)
    labels = scan.create_label_array()
    box_labels = scan.to_axial(labels)[box]
    lung = scan.to_axial(zones)[box] > 0
    progress(0, PROGRESS_MESSAGE)
    for slab_box, slab_labels in label_slabs(model, hu, lung, axial.pixel_mm, axial.positions_mm[box[0]]):
        box_labels[slab_box] = (
            slab_labels if trees is None else slab_labels * (scan.to_axial(trees)[box][slab_box] == 0)
        )
        progress(min(slab_box[0].stop / len(hu), 1), PROGRESS_MESSAGE)
    return labels


def _measure_airway_ml(scan: Scan, trees: np.ndarray) -> float:
    axial = scan.axial
    pixel_counts = [np.count_nonzero(plane == AIRWAY) for plane in scan.to_axial(trees)]
    return float(pixel_counts @ axial.slice_widths_mm) * axial.pixel_mm[0] * axial.pixel_mm[1] / 1000
