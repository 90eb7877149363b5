"""The product version. Slicer copies the package without installing it, so it cannot come from package metadata."""

__version__ = "0.3.0"
