"""Builds what a module finds in desktop Slicer: the scene, `slicer.app`, `slicer.modules`, `qt` and the main window."""

import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import slicer
import vtk
from PySide6 import QtCore, QtWidgets

from . import pythonqt, scripted, services, widgets
from .pythonqt import wrap_value
from .slice_controller import SegmentSelector
from .views import SliceView, ThreeDView

PANEL_WIDTH = 400
DEFAULT_WINDOW_HEIGHT = 1106
WINDOW_CHROME_HEIGHT = 173
"""Measured in desktop Slicer, as are the next two: the menu, tool and status bars, the logo and the Help section."""
PROBE_HEIGHT = 181
COLLAPSED_PROBE_HEIGHT = 25
VIEW_AREA = QtCore.QRect(402, 0, 640, 752)
DEFAULT_RECTANGLES = {
    "Red": QtCore.QRect(402, 0, 640, 480),
    "Green": QtCore.QRect(402, 482, 319, 270),
    "Yellow": QtCore.QRect(723, 482, 319, 270),
}
FOUR_UP = slicer.vtkMRMLLayoutNode.SlicerLayoutFourUpView
MODULE_LOGICS = {
    "Colors": slicer.vtkMRMLColorLogic,
    "Markups": slicer.vtkSlicerMarkupsLogic,
    "Plots": slicer.vtkSlicerPlotsLogic,
    "Segmentations": slicer.vtkSlicerSegmentationsModuleLogic,
    "SubjectHierarchy": slicer.vtkSlicerSubjectHierarchyModuleLogic,
    "Tables": slicer.vtkSlicerTablesLogic,
    "Transforms": slicer.vtkSlicerTransformLogic,
    "Volumes": slicer.vtkSlicerVolumesLogic,
}


def split_layout(element, rectangle):
    """Yield the singleton tag and QRect of each view in an element of a layout description."""
    if element.tag == "view":
        yield element.get("singletontag"), rectangle.adjusted(0, 0, -1, -1)
        return
    weights = [int(item.get("splitSize", 1)) for item in element]
    left, top, width, height = rectangle.getRect()
    for item, weight in zip(element, weights, strict=True):
        if element.get("type") == "horizontal":
            part = QtCore.QRect(left, top, width * weight // sum(weights), height)
            left += part.width()
        else:
            part = QtCore.QRect(left, top, width, height * weight // sum(weights))
            top += part.height()
        yield from split_layout(item[0], part)


class SegmentEditor(QtWidgets.QLabel):
    """Only remembers what it was asked to edit. Tests edit segments through the real segmentation logic."""

    def __init__(self):
        super().__init__("Segment Editor")
        self.editor = self
        self.editing = {}

    def self(self):
        return self

    def _set_entered(self, entered):
        pass

    def setSegmentationNode(self, node):
        self.editing["segmentation"] = node

    def setSourceVolumeNode(self, node):
        self.editing["volume"] = node

    def setCurrentSegmentID(self, segment_id):
        self.editing["segment"] = segment_id


class MainWindow(QtWidgets.QMainWindow):
    """Slicer's own layouts are all shown as three slice views. A module's layout follows its description."""

    def __init__(self, logic):
        super().__init__(objectName="qSlicerMainWindow")
        orientations = {"Red": "Axial", "Green": "Coronal", "Yellow": "Sagittal"}
        self._views = {name: SliceView(logic, name, orientation) for name, orientation in orientations.items()}
        self._view_3d = ThreeDView(logic)
        self._panel = QtWidgets.QScrollArea(widgetResizable=True, frameShape=QtWidgets.QFrame.NoFrame)
        self.statusBar().hide()
        self.setCentralWidget(QtWidgets.QWidget())
        self.centralWidget().setFixedSize(VIEW_AREA.right() + 1, VIEW_AREA.height())
        self._data_probe = widgets.ctkCollapsibleButton(self)
        self._data_probe.setObjectName("DataProbeCollapsibleWidget")
        self._data_probe.hide()
        self._data_probe.contentsCollapsed.connect(self._update_panel_height)
        self._set_height(DEFAULT_WINDOW_HEIGHT)
        for widget in (self._panel, self._view_3d, *self._views.values()):
            widget.setParent(self.centralWidget())
        self._layout_node = slicer.vtkMRMLLayoutNode()
        self._layout_node.SetSingletonTag("vtkMRMLLayoutNode")
        logic.GetMRMLScene().AddNode(self._layout_node)
        self._layout_node.AddObserver("ModifiedEvent", self._update_layout, 1.0)
        for layout_id in (slicer.vtkMRMLLayoutNode.SlicerLayoutNone, FOUR_UP):
            self._layout_node.AddLayoutDescription(layout_id, "")
        self._layout_node.SetViewArrangement(FOUR_UP)
        self._update_layout()

    def _set_height(self, height):
        self.setFixedHeight(height)
        self._update_panel_height()

    def _update_panel_height(self, *_):
        probe_height = COLLAPSED_PROBE_HEIGHT if self._data_probe.collapsed else PROBE_HEIGHT
        self._panel.setFixedSize(PANEL_WIDTH, self.maximumHeight() - WINDOW_CHROME_HEIGHT - probe_height)

    def _update_layout(self, *_):
        layout_id = self._layout_node.GetViewArrangement()
        rectangles = DEFAULT_RECTANGLES
        if layout_id > self._layout_node.SlicerLayoutUserView:
            description = ElementTree.fromstring(self._layout_node.GetLayoutDescription(layout_id))
            rectangles = dict(split_layout(description, VIEW_AREA))
        for name, view in (self._views | {"1": self._view_3d}).items():
            view.set_rectangle(rectangles.get(name))

    def moduleSelector(self):
        return SimpleNamespace(selectModule=self._select_module)

    def _select_module(self, name):
        widget = name and pythonqt.unwrap_value(slicer.util.getModule(name).widgetRepresentation())
        if widget is self._panel.widget():
            return
        if previous := self._panel.takeWidget():
            previous._set_entered(False)
        if widget:
            self._panel.setWidget(widget)
            widget._set_entered(True)


def observe_subject_hierarchy(scene):
    """Add and remove hierarchy items, and resolve them after a close, as qSlicerSubjectHierarchyPluginLogic does."""

    @vtk.calldata_type(vtk.VTK_OBJECT)
    def on_node_added(scene, event, node):
        if node.IsA("vtkMRMLDisplayableNode") and not (scene.IsImporting() or node.GetHideFromEditors()):
            hierarchy = scene.GetSubjectHierarchyNode()
            hierarchy.CreateItem(hierarchy.GetSceneItemID(), node)
        if node.IsA("vtkMRMLSegmentationNode"):
            for segment_event in (slicer.vtkSegmentation.SegmentAdded, slicer.vtkSegmentation.SegmentModified):
                node.AddObserver(segment_event, require_hierarchy_item)

    def require_hierarchy_item(node, event):
        """Slicer's Segmentations plugin logs a critical message in this case."""
        if node.GetScene() and not scene.IsBatchProcessing() and node.GetHideFromEditors():
            raise RuntimeError(f"Failed to access subject hierarchy item for segmentation node {node.GetName()}")

    @vtk.calldata_type(vtk.VTK_OBJECT)
    def on_node_removing(scene, event, node):
        if node.IsA("vtkMRMLDisplayableNode") and not scene.IsClosing():
            hierarchy = scene.GetSubjectHierarchyNode()
            if item := hierarchy.GetItemByDataNode(node):
                hierarchy.RemoveItem(item, False, False)

    scene.AddObserver(scene.EndCloseEvent, lambda *_: slicer.vtkMRMLSubjectHierarchyNode.ResolveSubjectHierarchy(scene))
    scene.AddObserver(scene.NodeAddedEvent, on_node_added)
    scene.AddObserver(scene.NodeAboutToBeRemovedEvent, on_node_removing)


class Application(QtCore.QObject):
    """`slicer.app`."""

    startupCompleted = QtCore.Signal()
    applicationName = QtCore.Property(str, lambda self: "Slicer")
    majorVersion = QtCore.Property(int, lambda self: 5)
    minorVersion = widgets.create_property(int, "minorVersion", 12)
    temporaryPath = QtCore.Property(str, lambda self: self._temporary.name)

    def __init__(self):
        super().__init__()
        self._temporary = tempfile.TemporaryDirectory(prefix="slicer-")
        self._qt = QtWidgets.QApplication(["Slicer"], organizationName="Harness")
        QtCore.QSettings.setPath(QtCore.QSettings.NativeFormat, QtCore.QSettings.UserScope, self._temporary.name)
        self._logic = self._build_scene()
        self._window = MainWindow(self._logic)
        self._selector = SegmentSelector(slicer.mrmlScene)

    def _build_scene(self):
        scene = slicer.mrmlScene = slicer.vtkMRMLScene()
        slicer.vtkMRMLSliceNode.AddDefaultSliceOrientationPresets(scene, True)
        scene.AddNode(slicer.vtkMRMLCrosshairNode())
        observe_subject_hierarchy(scene)
        logic = slicer.vtkSlicerApplicationLogic()
        logic.SetTemporaryPath(self._temporary.name)
        logic.SetSliceLogics(vtk.vtkCollection())
        logic.SetMRMLScene(scene)
        self._remote = slicer.vtkMRMLRemoteIOLogic()  # a scene bundle is unpacked into its cache
        self._remote.SetMRMLScene(scene)
        self._remote.GetCacheManager().SetRemoteCacheDirectory(self._temporary.name)
        self._remote.AddDataIOToScene()
        slicer.modules = SimpleNamespace()
        for name, cls in MODULE_LOGICS.items():
            module_logic = cls()
            module_logic.SetMRMLApplicationLogic(logic)
            module_logic.SetMRMLScene(scene)
            logic.SetModuleLogic(name, module_logic)
            setattr(slicer.modules, name.lower(), SimpleNamespace(logic=lambda module_logic=module_logic: module_logic))
        slicer.modules.colors.logic().AddDefaultColorNodes()
        editor = SegmentEditor()
        slicer.modules.segmenteditor = SimpleNamespace(widgetRepresentation=lambda: editor)
        return logic

    def applicationLogic(self):
        return self._logic

    def coreIOManager(self):
        return services.IOManager()

    def layoutManager(self):
        if self._logic.GetSliceLogics() is None:
            return None
        return SimpleNamespace(
            mrmlSliceLogics=self._logic.GetSliceLogics,
            sliceViewNames=lambda: tuple(self._window._views),
            sliceWidget=self._get_slice_widget,
            threeDViewCount=1,
            threeDWidget=lambda index: SimpleNamespace(threeDView=lambda: self._window._view_3d),
        )

    def _get_slice_widget(self, name):
        view = self._window._views.get(name)
        return view and SimpleNamespace(
            sliceView=lambda: SimpleNamespace(interactor=view.interactor),
            sliceController=lambda: SimpleNamespace(findChild={"qMRMLSegmentSelectorWidget": self._selector}.get),
        )

    def moduleManager(self):
        return SimpleNamespace(module=lambda name: getattr(slicer.modules, name.lower(), None))

    def processEvents(self, *flags):
        self._qt.processEvents(*flags)

    def testingEnabled(self):
        return False  # so that dialogs take the path that users get

    def topLevelWidgets(self):
        return [self._window] if self._logic.GetSliceLogics() is not None else []


def start_application(dialogs):
    application = Application()
    slicer.app = wrap_value(application)
    pythonqt.create_module(
        "qt", pythonqt.list_qt_classes() | dialogs.create_qt_classes() | {"QUiLoader": widgets.QUiLoader}
    )
    pythonqt.create_module("ctk", {name: cls for name, cls in widgets.CUSTOM.items() if name.startswith("ctk")})
    for cls in (widgets.qMRMLWidget, widgets.qMRMLNodeComboBox, scripted.qSlicerScriptedLoadableModuleWidget):
        setattr(slicer, cls.__name__, pythonqt.Class(cls))
    submodules = {
        "ScriptedLoadableModule": scripted,
        "packaging": services.Packaging(),
        "i18n": SimpleNamespace(tr=lambda text: text, translate=lambda context, text: text),
    }
    for name, submodule in submodules.items():
        sys.modules[f"slicer.{name}"] = submodule
        setattr(slicer, name, submodule)
    slicer.util.messageBox = dialogs.messageBox
    slicer.dicomDatabase = services.DicomDatabase()
    services.add_python_launcher(Path(application.temporaryPath))
    return application
