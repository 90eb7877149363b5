"""Stand-ins for the few CTK and qMRML widgets that the modules use, with only the names that Slicer's headers give."""

from xml.etree import ElementTree

from PySide6 import QtCore, QtUiTools, QtWidgets

from .pythonqt import require_qt515

scene_observer_tags = []
"""Of every combo box. They are removed when a session ends, or each test would update all earlier tests' boxes."""


def create_property(kind, name, default):
    """A Qt property that is merely stored."""
    return QtCore.Property(
        kind,
        lambda self: vars(self).get(f"_{name}", default),
        lambda self, value: vars(self).update({f"_{name}": value}),
    )


class ctkCollapsibleButton(QtWidgets.QWidget):
    """A title bar over a layout, which it hides when collapsed."""

    contentsCollapsed = QtCore.Signal(bool)

    def __init__(self, parent=None):
        super().__init__(parent)
        self._bar = QtWidgets.QToolButton(self, checkable=True, checked=True, autoRaise=True)
        self._bar.setToolButtonStyle(QtCore.Qt.ToolButtonTextBesideIcon)
        self._bar.setStyleSheet("border: none")
        self._bar.toggled.connect(self._set_expanded)
        self.setContentsMargins(0, 24, 0, 0)
        self._set_expanded(True)

    def _set_expanded(self, expanded):
        self._bar.setArrowType(QtCore.Qt.DownArrow if expanded else QtCore.Qt.RightArrow)
        self.setMaximumHeight(2**24 - 1 if expanded else 24)
        self.contentsCollapsed.emit(not expanded)

    def _set_title(self, text):
        self._bar.setText(text)
        self._bar.adjustSize()

    text = QtCore.Property(str, lambda self: self._bar.text(), _set_title)
    collapsed = QtCore.Property(
        bool, lambda self: not self._bar.isChecked(), lambda self, collapsed: self._bar.setChecked(not collapsed)
    )


class qMRMLWidget(QtWidgets.QWidget):
    """Hands the scene only to the widgets that the .ui file connects it to."""

    _connected = ()

    def setMRMLScene(self, scene):
        for widget in self._connected:
            widget.setMRMLScene(scene)


class qMRMLNodeComboBox(QtWidgets.QWidget):
    currentNodeChanged = QtCore.Signal(object)
    nodeActivated = QtCore.Signal(object)
    nodeTypes = create_property("QStringList", "nodeTypes", [])
    showChildNodeTypes = create_property(bool, "showChildNodeTypes", True)
    noneEnabled = create_property(bool, "noneEnabled", False)
    noneDisplay = create_property(str, "noneDisplay", "None")
    addEnabled = create_property(bool, "addEnabled", True)
    removeEnabled = create_property(bool, "removeEnabled", True)

    def __init__(self, parent=None):
        super().__init__(parent)
        self._scene = None
        self._current_node = None
        self._nodes = []
        self._box = QtWidgets.QComboBox()
        self._box.setSizeAdjustPolicy(QtWidgets.QComboBox.AdjustToMinimumContentsLengthWithIcon)
        self._box.activated.connect(self._activate_row)
        QtWidgets.QHBoxLayout(self).addWidget(self._box)
        self.layout().setContentsMargins(0, 0, 0, 0)
        self.setSizePolicy(QtWidgets.QSizePolicy.Expanding, QtWidgets.QSizePolicy.Fixed)

    def setMRMLScene(self, scene):
        self._scene = scene
        callbacks = dict.fromkeys((scene.NodeAddedEvent, scene.NodeRemovedEvent), self._update_rows)
        callbacks |= dict.fromkeys((scene.EndImportEvent, scene.EndCloseEvent), self._rebuild_rows)
        # Slicer's models also observe at this priority.
        scene_observer_tags.extend(scene.AddObserver(event, callback, 10.0) for event, callback in callbacks.items())
        self._update_rows()

    def _rebuild_rows(self, *_):
        """As qMRMLSceneModel::updateScene, which removes every row and adds them again: the choice is lost."""
        self.setCurrentNode(None)
        self._update_rows()

    def _activate_row(self, row):
        node = self._nodes[row]
        self.setCurrentNode(node)
        self.nodeActivated.emit(node)

    def currentNode(self):
        return self._current_node

    def setCurrentNode(self, node):
        if node not in self._nodes:
            node = None
        self._box.setCurrentIndex(self._nodes.index(node) if node in self._nodes else -1)
        if node is not self._current_node:
            self._current_node = node
            self.currentNodeChanged.emit(node)

    def _update_rows(self, *_):
        nodes = [
            node
            for kind in self.nodeTypes
            for node in self._scene.GetNodesByClass(kind)
            if not node.GetHideFromEditors() and (self.showChildNodeTypes or node.GetClassName() == kind)
        ]
        previous_row = self._box.currentIndex()
        was_selected = self._current_node is not None
        self._nodes = [None, *nodes] if self.noneEnabled else nodes
        self._box.clear()
        self._box.addItems([node.GetName() if node else self.noneDisplay for node in self._nodes])
        if self._current_node in self._nodes or not self._nodes:
            self.setCurrentNode(self._current_node)
        else:  # As QComboBox does when its current row is removed: the next row, or else the last.
            self.setCurrentNode(self._nodes[min(previous_row, len(self._nodes) - 1) if was_selected else 0])


CUSTOM = {cls.__name__: cls for cls in (ctkCollapsibleButton, qMRMLWidget, qMRMLNodeComboBox)}


class QUiLoader(QtCore.QObject):
    """Loads a form, and refuses what Qt 5.15's loader would skip or misread in silence."""

    def load(self, file):
        form = ElementTree.fromstring(file.readAll().data())
        declared = {element.text for element in form.iterfind("customwidgets/customwidget/class")}
        for element in form.iter("widget"):
            kind = element.get("class")
            cls = CUSTOM[kind] if kind in declared else getattr(QtWidgets, "QFrame" if kind == "Line" else kind)
            for item in element.iterfind("property") if kind != "Line" else ():
                require_qt515(cls, item.get("name"))
        for element in [*form.iter("enum"), *form.iter("set")]:
            if any(value.count("::") > 1 for value in element.text.split("|")):
                raise ValueError(f"Qt 5.15 misreads the long enum name {element.text}")

        receivers = []
        for connection in form.findall("connections/connection"):
            if connection.findtext("signal") == "mrmlSceneChanged(vtkMRMLScene*)":
                receivers.append(connection.findtext("receiver"))
                form.find("connections").remove(connection)
        loader = QtUiTools.QUiLoader()
        source = QtCore.QBuffer()
        for name in declared:
            loader.registerCustomWidget(CUSTOM[name])
        source.setData(ElementTree.tostring(form))
        root = loader.load(source)
        root._connected = [root.findChild(QtWidgets.QWidget, name) for name in receivers]
        return root
