"""Where networks run, and at what precision."""

from __future__ import annotations

import ctypes
import sys
from typing import TYPE_CHECKING

from lungcad_core.errors import LungCADError

if TYPE_CHECKING:
    import torch

DEVICES = ("auto", "cpu", "cuda", "mps")


class _TritonGuard:
    """Makes importing triton an ImportError, which torch expects, where it would be a segmentation fault.

    Drawing with Mesa's OpenGL, as Slicer may, puts the system's LLVM among the process's global symbols. Triton's
    own copy of LLVM then binds to those, and crashes as it loads. torch.optim imports triton, though we never use it.
    """

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "triton._C" and hasattr(ctypes.CDLL(None), "LLVMContextCreate"):
            raise ImportError("triton cannot be loaded beside the graphics driver's LLVM.", name=name)


if sys.platform == "linux":
    sys.meta_path.insert(0, _TritonGuard)


def choose_device(name: str = "auto") -> torch.device:
    """The device called `name`; for "auto", a GPU when there is one."""
    import torch

    availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, is_available in availability.items() if is_available)
    if not availability.get(name):
        choices = ", ".join(kind for kind, is_available in availability.items() if is_available)
        raise LungCADError(f"PyTorch finds no {name!r} device on this machine. Choose from: auto, {choices}.")
    return torch.device(name)


def choose_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has instructions for it, else float32: emulating it is slower than not using it."""
    import torch

    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        # torch 2.2 has no get_capabilities, and uses float32.
        capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
        has_bfloat16 = device.type == "cpu" and capabilities.get("avx512_bf16", False)
    return torch.bfloat16 if has_bfloat16 else torch.float32
