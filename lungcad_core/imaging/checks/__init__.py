"""Checks of a scan's values, header and orientation that need no model."""
