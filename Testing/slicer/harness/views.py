"""Slicer's own view pipelines and mouse handling, inside Qt widgets."""

from typing import override

import numpy as np
import slicer
import vtk
from PySide6 import QtCore, QtGui, QtWidgets
from vtk.util.numpy_support import vtk_to_numpy

SLICE_MANAGERS = (
    "vtkMRMLCrosshairDisplayableManager",
    "vtkMRMLMarkupsDisplayableManager",
    "vtkMRMLModelSliceDisplayableManager",
    "vtkMRMLSegmentationsDisplayableManager2D",
)
THREE_D_MANAGERS = ("vtkMRMLModelDisplayableManager",)
BUTTONS = {QtCore.Qt.LeftButton: "LeftButton", QtCore.Qt.RightButton: "RightButton"}


class View(QtWidgets.QLabel):
    """Software rendering is slow, so the image is rendered only by `render_pixels`."""

    def __init__(self, app_logic, node, factory, manager_names):
        super().__init__()
        self.setMouseTracking(True)
        self.setFocusPolicy(QtCore.Qt.ClickFocus)
        self.node = node
        self._renderer = vtk.vtkRenderer()
        self._window = vtk.vtkRenderWindow(off_screen_rendering=True, multi_samples=0)
        self._window.AddRenderer(self._renderer)
        self._interactor = vtk.vtkGenericRenderWindowInteractor(render_window=self._window)
        self._interactor.SetInteractorStyle(vtk.vtkInteractorStyleUser())
        self._interactor.Initialize()
        self._interactor.EnableRenderOff()
        factory.SetMRMLApplicationLogic(app_logic)
        for name in manager_names:
            if not factory.IsDisplayableManagerRegistered(name):
                factory.RegisterDisplayableManager(name)
        self._managers = factory.InstantiateDisplayableManagers(self._renderer)
        self._managers.SetMRMLDisplayableNode(node)

    def interactor(self):
        return self._interactor

    def set_rectangle(self, rectangle):
        """Show the view in this QRect of its parent. None removes it from the layout."""
        self.setVisible(rectangle is not None)
        self.node.SetMappedInLayout(rectangle is not None)
        if rectangle is not None:
            self.setGeometry(rectangle)
            self._window.SetSize(rectangle.width(), rectangle.height())

    def render_pixels(self):
        """Render the view, and return it as RGB rows from the top."""
        self._window.Render()
        capture = vtk.vtkWindowToImageFilter(input=self._window, read_front_buffer=False)
        capture.Update()
        rgb = vtk_to_numpy(capture.GetOutput().GetPointData().GetScalars())
        rgb = np.ascontiguousarray(rgb.reshape(self.height(), self.width(), 3)[::-1])
        image = QtGui.QImage(rgb.data, self.width(), self.height(), rgb.strides[0], QtGui.QImage.Format_RGB888)
        self.setPixmap(QtGui.QPixmap.fromImage(image))
        return rgb

    def _send_event(self, event, name):
        self._interactor.SetEventInformation(int(event.position().x()), self.height() - 1 - int(event.position().y()))
        self._interactor.InvokeEvent(name)

    @override
    def mouseMoveEvent(self, event):
        self._send_event(event, "MouseMoveEvent")

    @override
    def mousePressEvent(self, event):
        self._send_event(event, f"{BUTTONS[event.button()]}PressEvent")

    @override
    def mouseReleaseEvent(self, event):
        self._send_event(event, f"{BUTTONS[event.button()]}ReleaseEvent")


class SliceView(View):
    def __init__(self, app_logic, name, orientation):
        logic = slicer.vtkMRMLSliceLogic()
        logic.SetMRMLApplicationLogic(app_logic)
        logic.SetMRMLScene(app_logic.GetMRMLScene())
        node = logic.AddSliceNode(name)
        node.SetDefaultOrientation(orientation)
        node.SetOrientation(orientation)
        app_logic.GetSliceLogics().AddItem(logic)
        super().__init__(
            app_logic, node, slicer.vtkMRMLSliceViewDisplayableManagerFactory.GetInstance(), SLICE_MANAGERS
        )
        self.logic = logic
        self._image_actor = vtk.vtkActor2D(mapper=vtk.vtkImageMapper(color_window=255, color_level=127.5))
        self._image_actor.GetProperty().SetDisplayLocationToBackground()
        self._renderer.GetActiveCamera().ParallelProjectionOn()
        self._renderer.AddViewProp(self._image_actor)
        self._interactor_style = slicer.vtkMRMLSliceViewInteractorStyle()
        self._interactor_style.SetSliceLogic(logic)
        self._interactor_style.SetDisplayableManagers(self._managers)
        self._interactor_style.SetInteractor(self._interactor)

    def set_rectangle(self, rectangle):
        super().set_rectangle(rectangle)
        if rectangle is not None:
            self.logic.ResizeSliceNode(self.width(), self.height())

    def fit(self):
        self.logic.ResizeSliceNode(self.width(), self.height())
        self.logic.FitSliceToBackground()

    def set_field_of_view(self, width_mm):
        self.node.SetFieldOfView(width_mm, width_mm * self.height() / self.width(), self.node.GetFieldOfView()[2])

    def convert_ras_to_position(self, ras):
        x, y, *_ = np.linalg.solve(slicer.util.arrayFromVTKMatrix(self.node.GetXYToRAS()), [*ras, 1])
        return QtCore.QPoint(round(x), self.height() - 1 - round(y))

    def convert_position_to_ras(self, position):
        xy = [position.x(), self.height() - 1 - position.y(), 0, 1]
        return np.array(self.node.GetXYToRAS().MultiplyPoint(xy)[:3])

    def render_pixels(self):
        image = self.logic.GetImageDataConnection()
        self._image_actor.GetMapper().SetInputConnection(image)
        self._image_actor.SetVisibility(image is not None)
        return super().render_pixels()


class ThreeDView(View):
    """Shows model nodes from the front. Its camelCase methods are those of qMRMLThreeDView."""

    def __init__(self, app_logic):
        node = slicer.vtkMRMLViewNode()
        node.SetSingletonTag("1")
        node.SetLayoutName("1")
        app_logic.GetMRMLScene().AddNode(node)
        factory = slicer.vtkMRMLThreeDViewDisplayableManagerFactory.GetInstance()
        super().__init__(app_logic, node, factory, THREE_D_MANAGERS)
        self._renderer.SetBackground(node.GetBackgroundColor())
        self._renderer.SetBackground2(node.GetBackgroundColor2())
        self._renderer.GradientBackgroundOn()
        camera = self._renderer.GetActiveCamera()
        camera.SetPosition(0, 500, 0)
        camera.SetViewUp(0, 0, 1)

    def mrmlViewNode(self):
        return self.node

    def renderWindow(self):
        return self._window

    def displayableManagerByClassName(self, name):
        return self._managers.GetDisplayableManagerByClassName(name)

    def convert_ras_to_position(self, ras):
        self._renderer.SetWorldPoint(*ras, 1)
        self._renderer.WorldToDisplay()
        x, y, _ = self._renderer.GetDisplayPoint()
        return QtCore.QPoint(round(x), self.height() - 1 - round(y))
