"""Resampling scans to the grids that the networks and comparisons use."""
