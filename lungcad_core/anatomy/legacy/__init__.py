"""Inference for the lung and lobe model files of earlier releases. Their results are fixed: change no constant."""
