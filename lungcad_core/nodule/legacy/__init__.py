"""Inference for the 3D model format of 0.2.0. Stored files must keep their results: change no constant here."""
