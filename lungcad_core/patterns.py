"""The six patterns. A pattern's label value is its place here, counted from 1."""

PATTERNS = ("normal", "ground_glass", "consolidation", "reticular", "emphysema", "honeycombing")
NORMAL, GROUND_GLASS, CONSOLIDATION, RETICULAR, EMPHYSEMA, HONEYCOMBING = range(1, 7)
COLOURS = {
    "normal": (0.2, 0.75, 0.3),
    "ground_glass": (1.0, 0.88, 0.1),
    "consolidation": (1.0, 0.55, 0.75),
    "reticular": (0.1, 0.88, 0.92),
    "emphysema": (0.92, 0.15, 0.15),
    "honeycombing": (0.15, 0.3, 0.95),
}


def format_title(pattern: str) -> str:
    """A pattern's name as it is shown to users."""
    return pattern.replace("_", " ").capitalize()
