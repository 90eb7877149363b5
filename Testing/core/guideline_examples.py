"""Patients and nodule facts for testing the guidelines."""

from dataclasses import replace

from lungcad_core.nodule.guidelines import Facts, Patient

INCIDENTAL = Patient("incidental", 60, "male", 1, False, False, False, "none", False, False)
FIRST, REPEAT = (replace(INCIDENTAL, setting=setting, smoker=True) for setting in ("first-screen", "repeat-screen"))


def create_facts(long_mm, short_mm=None, type="solid", **fields):
    return Facts(long_mm, short_mm or long_mm, type, **{"spiculated": False, "lobe": "RLL"} | fields)
