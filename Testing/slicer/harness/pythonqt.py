"""The `qt` module: PySide6 under the rules of PythonQt, Slicer's binding, or under stricter ones.

Properties are attributes and all else is a call. Signals are named by signature. Enums are integers. Keyword arguments,
numpy scalars, None for text, and names that Qt 5.15 lacks are errors.
"""

import enum
import functools
import inspect
import operator
import sys
import types
from pathlib import Path

import numpy as np
from PySide6 import QtCore, QtGui, QtWidgets

QT515 = {
    name: set(members)
    for name, *members in map(str.split, Path(__file__).with_name("qt515.txt").read_text().splitlines())
}
TEXT_SETTERS = {"setText", "setToolTip", "setPlainText", "setTitle", "addItem", "setItemText", "showMessage"}
_wrappers = {}  # one wrapper per object, which it keeps alive as a C++ owner would


class Enum(int):
    """An integer that remembers which enum PySide6 wants it back as."""

    def __new__(cls, value, kind):
        self = super().__new__(cls, value)
        self.kind = kind
        return self

    def _combine_flags(self, other, operation):
        return Enum(operation(int(self), int(other)), self.kind)

    __or__ = functools.partialmethod(_combine_flags, operation=operator.or_)
    __and__ = functools.partialmethod(_combine_flags, operation=operator.and_)


def wrap_value(value):
    if isinstance(value, enum.Enum):
        return Enum(value.value, type(value))
    if isinstance(value, list):
        return tuple(map(wrap_value, value))
    if isinstance(value, QtCore.QObject | QtWidgets.QTableWidgetItem | QtWidgets.QListWidgetItem):
        if id(value) not in _wrappers:
            _wrappers[id(value)] = Wrapper(value)
        return _wrappers[id(value)]
    return Wrapper(value) if type(value).__module__.startswith("PySide6") else value


def unwrap_value(value):
    if isinstance(value, np.generic):
        raise ValueError(f"Convert this {type(value).__name__} to a Python value before it reaches Qt")
    if isinstance(value, Enum):
        return value.kind(int(value))
    if isinstance(value, list | tuple):
        return list(map(unwrap_value, value))
    if inspect.ismethod(value):
        return lambda: value()  # for QTimer.singleShot: PythonQt keeps the receiver alive, and PySide6 would not
    return value._raw if isinstance(value, Wrapper) else value


def require_qt515(cls, name):
    """Stand-ins declare their own public names. All others must be in Qt 5.15, a property under its getter's name."""
    title = name[:1].upper() + name[1:]
    for base in cls.__mro__:
        if base.__module__.startswith(__package__):
            if name in vars(base) and not name.startswith("_"):
                return
        elif QT515.get(base.__name__, set()) & {name, f"is{title}", f"has{title}"}:
            return
    raise AttributeError(f"{cls.__name__} has no {name} in Qt 5.15")


def wrap_function(function, name):
    def call_function(*arguments, **keywords):
        if keywords:
            raise ValueError(f"{name}: PythonQt takes no keyword arguments")
        if name in TEXT_SETTERS and arguments[:1] == (None,):
            raise ValueError(f'{name}(None) shows the word "None" in Slicer')
        return wrap_value(function(*map(unwrap_value, arguments)))

    return call_function


class Signal:
    def __init__(self, sender, signature):
        self.sender = sender
        self.signature = signature

    def connect(self, slot):
        name, _, parameters = self.signature[:-1].partition("(")
        argument_count = len(parameters.split(",")) if parameters else 0
        # PythonQt fills every positional parameter that it can, even those with defaults.
        code = getattr(slot, "__code__", None)
        parameter_count = (
            code.co_argcount - inspect.ismethod(slot)
            if code and not code.co_flags & inspect.CO_VARARGS
            else argument_count
        )

        def call_slot(*values):
            try:
                slot(*map(wrap_value, values[:parameter_count]))
            except Exception:
                sys.excepthook(*sys.exc_info())

        # PySide6 picks the overload by the number of parameters.
        receiver = (lambda: call_slot(), lambda a: call_slot(a), lambda a, b: call_slot(a, b))[argument_count]
        connection = getattr(self.sender._raw, name).connect(receiver)
        self.sender._connections.append((self.signature, slot, connection))
        return True

    def disconnect(self, slot=None):
        matches = [
            entry for entry in self.sender._connections if entry[0] == self.signature and slot in (None, entry[1])
        ]
        for entry in matches:
            QtCore.QObject.disconnect(entry[2])
            self.sender._connections.remove(entry)
        return bool(matches)


@functools.cache
def inspect_class(cls):
    """A class's properties by name, and its signals' signatures, as Qt itself reports them."""
    if not issubclass(cls, QtCore.QObject):
        return {}, []
    meta = cls.staticMetaObject
    properties = {meta.property(i).name(): meta.property(i) for i in range(meta.propertyCount())}
    methods = map(meta.method, range(meta.methodCount()))
    signals = [m.methodSignature().toStdString() for m in methods if m.methodType() == QtCore.QMetaMethod.Signal]
    return properties, [signature.replace("PyObject", "vtkMRMLNode*") for signature in signals]


class Wrapper:
    def __init__(self, raw):
        vars(self).update(_raw=raw, _connections=[])

    def className(self):
        return type(self._raw).__name__

    def findChild(self, class_name, name):
        child = self._raw.findChild(QtCore.QObject, name)
        return wrap_value(child) if type(child).__name__ == class_name else None

    def connect(self, signature, slot):
        return self._get_signal(signature).connect(slot)

    def disconnect(self, signature, slot=None):
        return self._get_signal(signature).disconnect(slot)

    def _get_signal(self, signature):
        signature = signature.replace(" ", "")
        if signature not in inspect_class(type(self._raw))[1]:
            raise ValueError(f"{self.className()} has no signal {signature}")  # Slicer only logs this
        require_qt515(type(self._raw), signature.partition("(")[0])
        return Signal(self, signature)

    def __getattr__(self, name):
        name = "objectName" if name == "name" and isinstance(self._raw, QtCore.QObject) else name
        properties, signals = inspect_class(type(self._raw))
        require_qt515(type(self._raw), name)
        if name in properties:
            return wrap_value(self._raw.property(name))
        for signature in signals:
            if signature.startswith(f"{name}("):
                return Signal(self, signature)
        member = getattr(self._raw, name)
        return wrap_function(member, name) if callable(member) else wrap_value(member)

    def __setattr__(self, name, value):
        name = "objectName" if name == "name" else name
        meta_property = inspect_class(type(self._raw))[0].get(name)
        if meta_property is None or not meta_property.isWritable():
            raise AttributeError(f"{self.className()}.{name} is not a writable property")
        require_qt515(type(self._raw), name)
        if value is None or not self._raw.setProperty(name, unwrap_value(value)):
            raise ValueError(f"{self.className()}.{name} cannot be {value!r}")


class Class:
    """A Qt class as `qt` offers it: called to construct, and holding enum values and static methods."""

    def __init__(self, cls):
        self._cls = cls

    def __call__(self, *arguments, **keywords):
        return wrap_function(self._cls, self._cls.__name__)(*arguments, **keywords)

    def __instancecheck__(self, value):
        return isinstance(unwrap_value(value), self._cls)

    def __getattr__(self, name):
        require_qt515(self._cls, name)
        member = getattr(self._cls, name)
        if isinstance(member, type):
            raise AttributeError(f"Leave {name} out: enum values belong to the class itself")
        return wrap_function(member, name) if callable(member) else wrap_value(member)


def create_module(name, classes):
    """An importable module of wrapped classes."""
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update({key: Class(cls) for key, cls in classes.items()})
    return module


def list_qt_classes():
    qt_modules = (QtCore, QtGui, QtWidgets)
    return {name: getattr(qt_module, name) for name in QT515 for qt_module in qt_modules if hasattr(qt_module, name)}
