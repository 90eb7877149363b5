"""The nodule model's stage for single and gapped slices.

Model files of 0.1.0 and 0.2.0 run the same code, and must keep their results: change no constant here.
"""
