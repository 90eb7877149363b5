"""With this folder on PYTHONPATH, every process runs the networks in float32, as on a processor without bfloat16."""

from lungcad_core.learning import devices


def choose_float32(device):
    import torch

    return torch.float32


devices.choose_dtype = choose_float32
