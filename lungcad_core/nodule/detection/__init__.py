"""Detecting nodules in a whole scan."""
