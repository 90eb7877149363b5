"""The anatomy of one scan."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lungcad_core.anatomy.names import AIRLESS_LUNG, AIRWAY, COMPARTMENT_MASK, PLEURAL_AIR, PLEURAL_FLUID, VESSEL


@dataclass(frozen=True, eq=False)
class Anatomy:
    """Arrays like `scan.hu`, with the label values of `anatomy.names`. Each property computes a boolean array."""

    lungs: np.ndarray = field(repr=False)
    lobes: np.ndarray | None = field(default=None, repr=False)
    """None unless the scan shows the lungs whole, or the user gave the lobes."""
    trees: np.ndarray | None = field(default=None, repr=False)
    """1 in vessels and 2 in airways. None where there is no volume to trace them in."""
    fissures: dict[str, str] = field(default_factory=dict)
    """For each fissure that the lobe model placed, "seen" or "estimated"."""
    sources: dict[str, Any] = field(default_factory=dict, repr=False)
    """For "lungs", "lobes" and "trees": the stamp of the model that segmented them, "user", or None."""
    compartments: np.ndarray | None = field(default=None, repr=False)
    """0, or the label of airless lung, pleural fluid or pleural air, plus its side shifted by SIDE_SHIFT."""

    @property
    def vessels(self) -> np.ndarray:
        """The arteries and veins within the lungs."""
        return self._select_tree(VESSEL)

    @property
    def airways(self) -> np.ndarray:
        """The lumen of the trachea and bronchi."""
        return self._select_tree(AIRWAY)

    @property
    def airless_lung(self) -> np.ndarray:
        """Consolidation, collapse and tumours. It is part of `lungs`."""
        return self._select_compartment(AIRLESS_LUNG)

    @property
    def pleural_fluid(self) -> np.ndarray:
        """Effusions. They are outside `lungs`."""
        return self._select_compartment(PLEURAL_FLUID)

    @property
    def pleural_air(self) -> np.ndarray:
        """A pneumothorax, or a giant bulla that resembles one. It is outside `lungs`."""
        return self._select_compartment(PLEURAL_AIR)

    def _select_tree(self, label: int) -> np.ndarray:
        return np.zeros(self.lungs.shape, bool) if self.trees is None else self.trees == label

    def _select_compartment(self, label: int) -> np.ndarray:
        if self.compartments is None:
            return np.zeros(self.lungs.shape, bool)
        return self.compartments & COMPARTMENT_MASK == label
