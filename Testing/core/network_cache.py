"""Reuses the networks' results within a test process, since many tests analyse the same few scans.

A result is reused only for the same model object and for arguments of the same content and memory layout.
"""

import copy
import functools
import inspect
import pickle
import zlib
from collections import OrderedDict

import numpy as np


def compute_checksum(value):
    """Arrays are summed slice by slice, as pickling a view would first copy it."""
    if isinstance(value, np.ndarray):
        planes = value if value.ndim > 2 else [value]
        checksums = tuple(zlib.crc32(np.ascontiguousarray(plane)) for plane in planes)
        return value.shape, value.strides, value.dtype.str, checksums
    if hasattr(value, "origins_lps"):
        geometry = value.origins_lps, value.row_step_lps, value.column_step_lps, value.details.thickness_mm
        return compute_checksum(value.hu), *map(compute_checksum, geometry)
    return pickle.dumps(value)


def cache_method(method, max_entry_count):
    """Return `method`, which must be pure, with a least-recently-used cache. A generator becomes a list."""
    results = OrderedDict()

    @functools.wraps(method)
    def call_with_cache(model, *arguments, **options):
        key = model, *options, *map(compute_checksum, (*arguments, *options.values()))
        if key not in results:
            result = method(model, *arguments, **options)
            results[key] = copy.deepcopy(list(result) if inspect.isgenerator(result) else result)
            if len(results) > max_entry_count:
                results.popitem(last=False)
        results.move_to_end(key)
        return copy.deepcopy(results[key])

    return call_with_cache


def install_caches(monkeypatch):
    from lungcad_core.anatomy.chest_model import ChestModel
    from lungcad_core.anatomy.structures import StructureModel
    from lungcad_core.ild.stacks import SparseStackModel
    from lungcad_core.nodule.patch_model import PatchModel

    for owner, name, max_entry_count in (
        (ChestModel, "predict_codes", 40),
        (StructureModel, "divide", 12),
        (SparseStackModel, "label_stack", 20),
        (PatchModel, "find_candidates", 100),
        (PatchModel, "verify_candidates", 300),
    ):
        monkeypatch.setattr(owner, name, cache_method(getattr(owner, name), max_entry_count))
