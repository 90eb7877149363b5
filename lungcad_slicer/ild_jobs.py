"""The ILD Classifier's long-running functions, for a `Job`'s worker process.

A `request` is a whole session, from `exam.jobs.create_job`.
"""

from typing import Any

from lungcad_core.annotation.collection import RoiCollection
from lungcad_core.exam.jobs import restore_session
from lungcad_core.learning.model_set import ModelSet
from lungcad_core.progress import Progress


def propose_rois(
    path: str, request: dict[str, Any], options: dict[str, Any], models: ModelSet, progress: Progress
) -> list[str]:
    """Call `RoiCollection.propose` with `options` on the collection at `path`."""
    progress(0, "Looking for ROIs…")
    session = restore_session(request, models)
    with RoiCollection.open(path) as collection:
        return collection.propose(session.scan, session=session, **options)


def export_exam(request: dict[str, Any], output_directory: str, dicom: bool, progress: Progress) -> None:
    from lungcad_core.reporting.outputs import write_exam

    progress(0, "Writing the report…")
    write_exam(restore_session(request).exam, output_directory, dicom)


def train_model(path: str, model_path: str, method: str, effort: float, device: str, progress: Progress) -> str:
    """Train on the collection at `path`, and return the description of how its ROIs were selected."""
    from lungcad_core.ild.paper.training import train_pattern_model

    with RoiCollection.open(path) as collection:
        training_set = collection.training_set()
    train_pattern_model(training_set, model_path, method, effort=effort, device=device, progress=progress)
    return training_set.describe_selection()
