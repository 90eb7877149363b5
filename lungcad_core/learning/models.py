"""Loading any model file into the class that runs it."""

import functools
import pkgutil
from pathlib import Path
from typing import Any, overload

from lungcad_core.errors import LungCADError
from lungcad_core.files import PathLike
from lungcad_core.learning.devices import choose_device
from lungcad_core.learning.model_file import find_model, read_model

# By task and method, the class whose `from_arrays(card, arrays, device)` builds the model. Named rather than
# imported, so that only the one in use is loaded, and so that a file can never choose code of its own.
CLASSES = {
    ("nodule", "patch"): "lungcad_core.nodule.patch_model:PatchModel",
    ("nodule", "lungcad"): "lungcad_core.nodule.slices.ensemble:SliceEnsembleModel",
    ("nodule", "3d"): "lungcad_core.nodule.legacy.format_0_2:VolumeModel",
    ("lungs", "lungcad"): "lungcad_core.anatomy.legacy.lungs_0_1:SliceModel",
    ("lungs", "3d"): "lungcad_core.anatomy.legacy.lungs_0_2:VolumeModel",
    ("lungs", "chest"): "lungcad_core.anatomy.chest_model:ChestModel",
    ("lobes", "lungcad"): "lungcad_core.anatomy.legacy.lobes_0_1:ShapeModel",
    ("lobes", "fissures"): "lungcad_core.anatomy.legacy.lobes_0_2:FissureModel",
    ("lobes", "joint"): "lungcad_core.anatomy.structures:StructureModel",
    ("ild", "lungcad"): "lungcad_core.ild.model:PatternModel",
    ("ild", "3d"): "lungcad_core.ild.stacks:StackModel",
    ("ild", "stacks"): "lungcad_core.ild.stacks:SparseStackModel",
    ("ild", "cnn"): "lungcad_core.ild.paper.classifiers:PatternCnn",
    ("ild", "svm"): "lungcad_core.ild.paper.classifiers:TextureSvm",
    ("nodule", "dbn"): "lungcad_core.nodule.paper.classifiers:BeliefNetwork",
    ("nodule", "cnn"): "lungcad_core.nodule.paper.classifiers:NoduleCnn",
    ("nodule", "sift-lbp-knn"): "lungcad_core.nodule.paper.classifiers:DescriptorNeighbours",
    ("nodule", "fractal-svm"): "lungcad_core.nodule.paper.classifiers:FractalSvm",
}


type ModelChoice[Model] = Model | PathLike | None
"""A loaded model, a shipped model's name, a model file, or None for the task's default."""


@overload
def load_model(model: PathLike | None = None, task: str | None = None, device: str = "auto") -> Any: ...
@overload
def load_model[Model](model: ModelChoice[Model], task: str | None = None, device: str = "auto") -> Model: ...
def load_model(model: Any = None, task: str | None = None, device: str = "auto") -> Any:
    """The model with this shipped name or in this file; with None, the default for `task`.

    Models are cached until their file changes. One that is already loaded is returned as it is.
    """
    if not hasattr(model, "card"):
        path = find_model(_name(model, task)).resolve()
        model = _load(path, path.stat().st_mtime_ns, device)
    if task:
        model.card.require_task(task)
    return model


def _name(model: PathLike | None, task: str | None) -> PathLike:
    return model if model is not None else task or "nodule"


@functools.lru_cache(maxsize=8)
def _load(path: Path, modified: int, device: str) -> Any:
    card, arrays = read_model(path)
    if (card.task, card.method) not in CLASSES:
        raise LungCADError(f"This LungCAD lacks the model's method, {card.method!r}. Update LungCAD.", path)
    model_class = pkgutil.resolve_name(CLASSES[card.task, card.method])
    chosen = choose_device(device)
    try:
        return model_class.from_arrays(card, arrays, chosen)
    except (KeyError, ValueError, TypeError, RuntimeError, AssertionError) as error:
        if chosen.type == "cpu":
            message = "The model file does not hold the weights that its card describes. Train it again."
            raise LungCADError(message, path, error) from error
        _load(path, modified, "cpu")  # torch raises the same errors for both faults; bad weights fail here too.
        message = f"The {chosen.type} device failed. Choose the device cpu, or check the GPU's driver and free memory."
        raise LungCADError(message, detail=error) from error
