"""The parameter node that stores a CT's exam in the scene, in the current format and those of earlier releases."""

import json
from dataclasses import dataclass
from typing import Any

from slicer.i18n import tr as _

from lungcad_core.errors import LungCADError
from lungcad_slicer import binding

NODE_CLASS = "vtkMRMLScriptedModuleNode"
PARAMETER_NAME = "nodules"
FORMAT_VERSION = 3
"""LungCAD 0.1.0 wrote format 1, and 0.2.0 wrote format 2."""


@dataclass(frozen=True)
class SceneRecord:
    session: dict[str, Any]
    """The result of `ExamSession.to_dict`."""
    selectedKey: str | None
    priorFingerprint: list[Any] | None
    """The `computeFingerprint` of the prior volume when it was chosen."""

    def toJson(self) -> str:
        content = {"session": self.session, "selected": self.selectedKey, "prior_fingerprint": self.priorFingerprint}
        return json.dumps({"format": FORMAT_VERSION} | content)

    @classmethod
    def fromJson(cls, text: str) -> "SceneRecord":
        content = json.loads(text)
        if content["format"] > FORMAT_VERSION:
            raise LungCADError(_("This CT's findings were saved by a newer LungCAD. Update LungCAD to see them."))
        if content["format"] < FORMAT_VERSION:
            content = _migrateRecord(content)
        return cls(content["session"], content["selected"], content["prior_fingerprint"])


def findRecordNode(volume: Any) -> Any:
    """The parameter node that was stored for the current voxels of `volume`, or None."""
    return next((node for node in binding.getBoundNodes(volume, NODE_CLASS) if node.GetParameter(PARAMETER_NAME)), None)


def computeFingerprint(volume: Any) -> list[Any]:
    """JSON values that change with the volume's voxels, geometry, stated thickness or stated orientation."""
    fingerprint = [
        binding.computeVoxelChecksum(volume),
        binding.getIjkToRas(volume).round(3).tolist(),
        volume.GetAttribute(binding.THICKNESS),
    ]
    if orientation := volume.GetAttribute(binding.ORIENTATION):
        fingerprint.append(orientation)
    return fingerprint


def _migrateRecord(content: dict[str, Any]) -> dict[str, Any]:
    """Convert format 1 or 2, which keep the patient, the prior and the search status under "context"."""
    session = {"nodules": content["nodules"], "rejected": content.get("rejected", {})} | content.get("context", {})
    for nodule in session["nodules"].values():
        match = nodule.get("match")
        if match and "likeness" in match:  # The key in format 1.
            match["correlation"] = match.pop("likeness")
    if all(value is None for value in session.get("patient", {}).values()):
        session["patient"] = None
    prior = session.get("prior")
    return {"session": session, "selected": content["selected"], "prior_fingerprint": prior and prior["state"]}
