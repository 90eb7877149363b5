"""The harness is only worth having if code that would fail in Slicer fails in it."""

import ast
import functools

import harness
import numpy as np
import pytest
import qt
import slicer


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("button.text()", TypeError),
        ("button.txet = 'x'", AttributeError),
        ("button.width = 5", AttributeError),
        ("button.setText(None)", ValueError),
        ("button.setFixedWidth(np.int64(5))", ValueError),
        ("qt.QPushButton(text='x')", ValueError),
        ("button.connect('clickd()', print)", ValueError),
        ("button.connect('clicked(int)', print)", ValueError),
        ("button.clicked[bool]", TypeError),
        ("qt.Qt.AlignmentFlag", AttributeError),
        ("qt.QFormLayout().setRowVisible", AttributeError),
        ("qt.QCheckBox().connect('checkStateChanged(Qt::CheckState)', print)", AttributeError),
        ("qt.QKeyCombination", AttributeError),
        ("slicer.qMRMLNodeComboBox().setNodeTypes", AttributeError),
    ],
)
def test_what_fails_in_pythonqt_or_qt5_fails_here(code, error):
    with pytest.raises(error):
        exec(code, {"qt": qt, "np": np, "slicer": slicer, "button": qt.QPushButton()})


def test_properties_are_attributes_and_enums_are_integers():
    label = qt.QLabel()
    label.text = "x"
    label.setAlignment(qt.Qt.AlignRight | qt.Qt.AlignTop)
    assert (label.text, label.alignment, qt.Qt.Checked) == ("x", 0x22, 2)


def test_slots_get_the_arguments_that_pythonqt_would_give():
    button = qt.QPushButton()
    received = []
    button.connect("clicked(bool)", lambda key="kept": received.append(key))
    button.connect("clicked()", lambda key="kept": received.append(key))
    button.connect("clicked(bool)", functools.partial(lambda *values: received.append(values), "first"))
    button.click()
    assert received == [False, "kept", ("first", False)]


def test_an_exception_in_a_slot_fails_the_test(app):
    button = qt.QPushButton()
    button.connect("clicked()", lambda: 1 / 0)
    button.click()
    with pytest.raises(ZeroDivisionError):
        app.process_events()


def test_an_exception_in_an_observer_fails_the_test(app):
    node = slicer.vtkMRMLTextNode()
    node.AddObserver("ModifiedEvent", lambda *_: 1 / 0)
    node.Modified()
    with pytest.raises(ZeroDivisionError):
        app.process_events()


def test_a_vtk_error_fails_the_test(app):
    slicer.vtkMRMLMarkupsFiducialNode().RemoveNthControlPoint(3)
    with pytest.raises(RuntimeError, match="RemoveNthControlPoint"):
        app.process_events()


def test_a_form_with_a_long_enum_name_is_refused(tmp_path):
    form = tmp_path / "form.ui"
    form.write_text(
        '<ui version="4.0"><widget class="QLabel" name="label"><property name="alignment">'
        "<set>Qt::AlignmentFlag::AlignCenter</set></property></widget></ui>"
    )
    with pytest.raises(ValueError, match="long enum"):
        slicer.util.loadUI(str(form))


def test_the_product_uses_no_threads_and_knows_no_harness():
    """Threads run here but starve in Slicer. Only the child process may have one."""
    for directory in [harness.ROOT / "lungcad_slicer", *harness.list_module_directories()]:
        for file in directory.rglob("*.py"):
            nodes = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
            imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
            imported += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
            banned = {"harness", "PySide6", "slicer_core", "concurrent", "asyncio"}
            banned |= set() if file.name == "worker.py" else {"threading"}
            assert not banned & {name.partition(".")[0] for name in imported}, file
