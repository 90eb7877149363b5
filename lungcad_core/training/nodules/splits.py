"""Which patients train the nodule model's 3D networks, which calibrate it, and which score it."""

from typing import Literal

type Split = Literal["training", "validation", "test"]

NO_FOLD = -1
TEST_FOLD = 0
VALIDATION_FOLD = 1
"""The patients of this fold whose ID ends in an odd character are the validation split."""
TEST_CASES = (
    *(f"LIDC-IDRI-{number:04}" for number in (1, 3, 24, 63, 153, 269, 350, 851, 1004, 1011)),
    "QIN-LSC-0028",
    "QIN-LSC-0049",
    "QIN-LSC-0055",
    "LungDx-A0001-lung",
    "LungDx-A0001-soft",
)
VALIDATION_CASES = tuple(f"LIDC-IDRI-{number:04}" for number in (222, 265, 769, 847, 1009))


def get_split(patient_id: str, fold: int) -> Split:
    """Return the split of a patient, or of a whole scan's case. `fold` is that of nodules.csv, or NO_FOLD."""
    if patient_id in TEST_CASES or fold == TEST_FOLD:
        return "test"
    if patient_id in VALIDATION_CASES or (fold == VALIDATION_FOLD and ord(patient_id[-1]) % 2):
        return "validation"
    return "training"
