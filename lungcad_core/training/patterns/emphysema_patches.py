"""The Chest Imaging Platform's expert-labelled patches of normal lung and five emphysema subtypes."""

from pathlib import Path

import numpy as np

from lungcad_core.ild.rois import RoiSet, with_context

CREDIT = "Emphysema patches: Chest Imaging Platform, Brigham and Women's Hospital, BSD-style licence"
PIXEL_MM = 0.7
"""Assumed: the patches record neither spacing nor patient."""
BLOCK_COUNT = 10
HELD_OUT_BLOCKS = ("block-3", "block-8")


def load_emphysema_patches(path: Path) -> RoiSet:
    """The patches labelled by subtype. Neighbours may share a patient, so each tenth of a subtype stands for one."""
    with np.load(path) as arrays:
        hu = arrays["hu"]
        subtypes = arrays["subtype"]
    block = np.zeros(len(hu), int)
    for subtype in np.unique(subtypes):
        rows = np.flatnonzero(subtypes == subtype)
        block[rows] = np.arange(len(rows)) * BLOCK_COUNT // len(rows)
    context = np.stack([with_context(patch, 0, 0) for patch in hu])
    patients = np.char.add("block-", block.astype(str))
    return RoiSet(context, np.full((len(hu), 2), PIXEL_MM), subtypes, patients, np.full(len(hu), "unknown"))
