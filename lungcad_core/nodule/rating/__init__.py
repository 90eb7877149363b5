"""Predicting radiologists' ratings of a segmented nodule."""
