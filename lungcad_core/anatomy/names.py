"""Names and label values of sides, lobes, trees and compartments. A name's label value is its index plus 1."""

SIDES = ("right", "left")
LOBES = ("RUL", "RML", "RLL", "LUL", "LLL")
SIDE_OF_LOBE = (0, 1, 1, 1, 2, 2)
"""Indexed by a lobe's label value."""
VESSEL = 1
AIRWAY = 2
AIRLESS_LUNG = 1
PLEURAL_FLUID = 2
PLEURAL_AIR = 3
SIDE_SHIFT = 2
COMPARTMENT_MASK = (1 << SIDE_SHIFT) - 1
"""A compartment label has one of the three values above in its lowest two bits, and its side in the next two."""
TREE_COLOURS = {"Vessels": (0.85, 0.25, 0.25), "Airways": (0.55, 0.8, 0.95)}
LOBE_COLOURS = ((0.9, 0.6, 0.3), (0.55, 0.75, 0.4), (0.4, 0.6, 0.85), (0.85, 0.5, 0.55), (0.6, 0.5, 0.8))
