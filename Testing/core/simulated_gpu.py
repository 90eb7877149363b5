"""A stand-in for a CUDA device. Tensors stay in host memory, and misplaced ones raise as they would with a GPU."""

import functools
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from lungcad_core.learning import models

GPU = torch.device("cuda", 0)
CROSS_DEVICE_FUNCTIONS = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "grad"}


def is_on_gpu(tensor):
    """The tag is on the storage, so that views and `.data` share it."""
    return not tensor.is_meta and getattr(tensor.untyped_storage(), "is_on_gpu", False)


def tag_as_gpu(value):
    if isinstance(value, Tensor) and not value.is_meta:
        value.untyped_storage().is_on_gpu = True
    return value


def names_gpu(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.is_on_gpu = names_gpu(device)

    @property
    def device(self):
        return GPU if self.is_on_gpu else torch.device("cpu")


class DevicePlacementMode(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.convolution_devices = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        uses_gpu = any(map(is_on_gpu, tensors))
        if name in ("to", "cpu"):
            return self.move_tensor(name, *args, **kwargs)
        if uses_gpu and name in ("device", "is_cuda", "is_cpu"):
            return {"device": GPU, "is_cuda": True, "is_cpu": False}[name]
        if uses_gpu and name in ("numpy", "__array__"):
            raise TypeError("Cannot convert a cuda tensor to numpy.")
        if name in CROSS_DEVICE_FUNCTIONS or name in ("_parse_to", "device"):
            result = function(*args, **kwargs)
            return tag_as_gpu(result) if name == "grad" and uses_gpu else result
        if name in ("__getitem__", "__setitem__") and is_on_gpu(args[0]):
            tensors = [value for value in args[2:] if isinstance(value, Tensor)]  # Indices may be on the host.
        if uses_gpu and any(tensor.ndim and not is_on_gpu(tensor) for tensor in tensors):
            raise RuntimeError(f"{name} got tensors on both cuda and cpu.")
        is_result_on_gpu = uses_gpu if kwargs.get("device") is None else names_gpu(kwargs["device"])
        if kwargs.get("generator") and getattr(kwargs["generator"], "is_on_gpu", False) != is_result_on_gpu:
            raise RuntimeError(f"{name} got a generator of another device.")
        if name.startswith(("conv", "mkldnn_conv")):
            self.convolution_devices.add("cuda" if uses_gpu else "cpu")
        if names_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        result = function(*args, **kwargs)
        return tree_map(tag_as_gpu, result) if is_result_on_gpu else result

    def move_tensor(self, name, tensor, *args, **kwargs):
        targets = [value for value in (*args, kwargs.get("device")) if isinstance(value, str | torch.device | Tensor)]
        to_gpu = name == "to" and is_on_gpu(tensor)
        for target in targets:
            to_gpu = is_on_gpu(target) if isinstance(target, Tensor) else names_gpu(target)
        result = tensor.to(*tree_map(self.replace_gpu, args), **tree_map(self.replace_gpu, kwargs))
        if result is tensor and to_gpu != is_on_gpu(tensor):
            result = result.clone()
        return tag_as_gpu(result) if to_gpu else result

    @staticmethod
    def replace_gpu(value):
        return torch.device("cpu") if names_gpu(value) else value


def isolate_model_cache():
    """`load_model` caches by file and device name, which must not mix models that were built under a patch."""
    return mock.patch.object(models, "_load", functools.cache(models._load.__wrapped__))


@contextmanager
def simulate_gpu():
    """Make the device "cuda" available, and yield the set of devices on which convolutions then run."""
    answers = {"is_available": True, "get_device_capability": (7, 0), "is_current_stream_capturing": False}
    with (
        mock.patch.multiple(torch.cuda, **{name: mock.Mock(return_value=value) for name, value in answers.items()}),
        mock.patch("torch.cuda.default_generators", [torch.default_generator]),
        mock.patch("torch.Generator", Generator),
        mock.patch("torch.accelerator.is_available", return_value=False),  # Optimisers would ask for its stream.
        isolate_model_cache(),
        DevicePlacementMode() as mode,
    ):
        yield mode.convolution_devices
