"""How a file names what made it."""

from typing import Any


def format_stamp(stamp: dict[str, Any]) -> str:
    """A model's stamp as one line."""
    return f"LungCAD {stamp['lungcad']}, model {stamp['name']} {stamp['version']}. Checked on: {stamp['checked_on']}"
