"""Matching nodules with a prior scan, and measuring their change."""
