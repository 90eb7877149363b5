"""Decimal rounding. A size is rounded once, where it is measured, so that every output shows the same value."""

from decimal import ROUND_HALF_UP, Decimal


def round_half_up(value: float) -> int:
    """Unlike `round`, which gives 8 for 8.5, and 149 for the float nearest to 149.5 from below."""
    return int(Decimal(f"{value:.6f}").quantize(Decimal(1), ROUND_HALF_UP))


def to_tenths(mm: float) -> int:
    """In whole tenths of a millimetre, which can be compared and subtracted exactly."""
    return round_half_up(10 * mm)


def round_mm(mm: float) -> float:
    return to_tenths(mm) / 10


def round_to_months(days: int) -> int:
    return round_half_up(days / 30.44)


def round_lengths(instance: object, *names: str) -> None:
    """Round these fields of a frozen dataclass, from its `__post_init__`."""
    for name in names:
        if (mm := getattr(instance, name)) is not None:
            object.__setattr__(instance, name, round_mm(mm))
