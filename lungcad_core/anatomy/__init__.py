"""Lungs, pleural spaces, lobes, vessels and airways."""
