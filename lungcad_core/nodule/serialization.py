"""Nodules with their outlines, matches and traces as JSON values: for a scene, or for another process."""

import base64
from typing import Any

import numpy as np

from lungcad_core.imaging.scan import Scan
from lungcad_core.nodule.follow_up.pairing import Match, Trace
from lungcad_core.nodule.result import Nodule

Packed = dict[str, Any]


def pack_nodule(nodule: Nodule) -> Packed:
    return {
        "analysis": nodule.to_dict(),
        "box": [[int(span.start), int(span.stop)] for span in nodule.box],
        "mask": base64.b64encode(np.packbits(nodule.mask).tobytes()).decode(),
    }


def unpack_nodule(packed: Packed, scan: Scan) -> Nodule:
    planes, rows, columns = (slice(*span) for span in packed["box"])
    shape = [stop - start for start, stop in packed["box"]]
    bits = np.unpackbits(np.frombuffer(base64.b64decode(packed["mask"]), np.uint8), count=int(np.prod(shape)))
    return Nodule.from_dict(packed["analysis"], scan, bits.reshape(shape), (planes, rows, columns))


def pack_match(match: Match) -> Packed:
    return vars(match) | {"prior": match.prior and pack_nodule(match.prior)}


def unpack_match(packed: Packed, prior: Scan) -> Match:
    fields: Packed = packed | {"prior": packed["prior"] and unpack_nodule(packed["prior"], prior)}
    return Match(**fields)


def pack_trace(trace: Trace) -> Packed:
    return vars(trace) | {"prior": pack_nodule(trace.prior), "now": trace.now and pack_nodule(trace.now)}


def unpack_trace(packed: Packed, scan: Scan, prior: Scan) -> Trace:
    now = unpack_nodule(packed["now"], scan) if packed["now"] else None
    point = tuple(packed["point_lps"]) if packed["point_lps"] else None
    return Trace(unpack_nodule(packed["prior"], prior), point, now, packed["confirmed"], packed.get("limitation"))
