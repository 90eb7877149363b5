"""LungCAD without Slicer: assess nodules and map interstitial patterns on chest CT. For research use."""

import os

import lazy_loader

# On Linux, torch then backs large tensors with huge pages, as numpy does. It avoids most page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # The names are in __init__.pyi.
