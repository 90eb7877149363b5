"""LungCAD's view layouts."""

from typing import Any

import slicer

from lungcad_slicer.events import refreshScreen

READING_LAYOUT_ID = 5861
COMPARISON_LAYOUT_ID = 5862
AXIAL_VIEW = "Red"
PRIOR_VIEW = "Green"
CURRENT_VIEW = "Yellow"

_SLICE_VIEW = """<view class="vtkMRMLSliceNode" singletontag="{0}">
  <property name="orientation" action="default">{1}</property>
  <property name="viewlabel" action="default">{0[0]}</property>
  <property name="viewcolor" action="default">{2}</property>
</view>"""
_RED = _SLICE_VIEW.format("Red", "Axial", "#F34A33")
_GREEN = _SLICE_VIEW.format("Green", "Coronal", "#6EB04B")
_YELLOW = _SLICE_VIEW.format("Yellow", "Sagittal", "#EDD54C")
_VIEW_3D = """<view class="vtkMRMLViewNode" singletontag="1">
  <property name="viewlabel" action="default">1</property>
</view>"""
DESCRIPTIONS = {
    READING_LAYOUT_ID: f"""<layout type="horizontal" split="true">
  <item splitSize="700">{_RED}</item>
  <item splitSize="300"><layout type="vertical">
    <item>{_VIEW_3D}</item><item>{_GREEN}</item><item>{_YELLOW}</item>
  </layout></item>
</layout>""",
    COMPARISON_LAYOUT_ID: f"""<layout type="horizontal"><item>{_GREEN}</item><item>{_YELLOW}</item></layout>""",
}


def getLayoutNode() -> Any:
    """None without a main window."""
    return slicer.mrmlScene.GetFirstNodeByClass("vtkMRMLLayoutNode")


def registerLayouts() -> None:
    """Called at start-up, since a saved scene stores only its layout's ID."""
    layoutNode = getLayoutNode()
    for layoutId, description in DESCRIPTIONS.items():
        if layoutNode and not layoutNode.IsLayoutDescription(layoutId):
            layoutNode.AddLayoutDescription(layoutId, description)


def setLayout(layoutId: int) -> int | None:
    """Switch to `layoutId`, and return the previous ID. Returns None without a main window."""
    layoutNode = getLayoutNode()
    if layoutNode is None:
        return None
    registerLayouts()
    previousId = layoutNode.GetViewArrangement()
    layoutNode.SetViewArrangement(layoutId)
    if not slicer.mrmlScene.IsBatchProcessing():
        refreshScreen()  # Until then the views have their old sizes, and resizing would change a new field of view.
    return previousId


def toggleReadingLayout() -> None:
    """Switch between the reading layout, with its large axial view, and Slicer's Four-Up."""
    if layoutNode := getLayoutNode():
        isReading = layoutNode.GetViewArrangement() == READING_LAYOUT_ID
        setLayout(layoutNode.SlicerLayoutFourUpView if isReading else READING_LAYOUT_ID)
