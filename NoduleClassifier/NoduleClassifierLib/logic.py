"""A CT's nodules for scripts, without the panel."""

from typing import Any

from numpy.typing import ArrayLike

from lungcad_core.errors import LungCADError
from lungcad_core.nodule.result import Nodule
from lungcad_slicer.exam_store import getExamStore


class NoduleFindings:
    """`sceneExam.session` is the `ExamSession` that both panels show. After changing it, call `sceneExam.commit()`."""

    def __init__(self, volume: Any) -> None:
        self.sceneExam = getExamStore().getExam(volume)

    def add(self, pointLps: ArrayLike) -> str:
        """Assess and list the nodule at a point, and return its key."""
        self.sceneExam.synchronize()
        key = self.sceneExam.addNodule(pointLps)
        self.sceneExam.commit()
        return key

    def nodules(self) -> list[Nodule]:
        """The nodules that are not rejected, in the order of their creation. Raises if one cannot be measured."""
        self.sceneExam.synchronize()
        if self.sceneExam.errorMessage:
            raise LungCADError(self.sceneExam.errorMessage)
        return [record.nodule for record in self.sceneExam.session.state.listed_records]
