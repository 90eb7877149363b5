"""Published rules for a nodule: Fleischner, Lung-RADS or BTS, and the Brock and Mayo risks."""

from lungcad_core.nodule.guidelines.advice import Advice
from lungcad_core.nodule.guidelines.british import bts
from lungcad_core.nodule.guidelines.guidance import Guidance, advise, advise_nodules, propose
from lungcad_core.nodule.guidelines.incidental import fleischner
from lungcad_core.nodule.guidelines.inputs import NEW, Earlier, Facts, Patient
from lungcad_core.nodule.guidelines.risk import brock, mayo
from lungcad_core.nodule.guidelines.screening import lung_rads
from lungcad_core.nodule.guidelines.volumetry import lung_rads_by_volume

__all__ = [
    "NEW",
    "Advice",
    "Earlier",
    "Facts",
    "Guidance",
    "Patient",
    "advise",
    "advise_nodules",
    "brock",
    "bts",
    "fleischner",
    "lung_rads",
    "lung_rads_by_volume",
    "mayo",
    "propose",
]
