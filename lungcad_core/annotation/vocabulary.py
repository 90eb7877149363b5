"""Parsing the answers, lobes and reader names of a collection from the ways in which users write them."""

import re
import unicodedata

from lungcad_core.anatomy.names import LOBES
from lungcad_core.errors import LungCADError
from lungcad_core.patterns import PATTERNS

ANSWERS = (*PATTERNS, "ambiguous", "unusable")
"""An answer's key in Slicer is its 1-based index here. The last two are excluded from training."""
LOBE_NAMES = dict(zip(LOBES, ("Right upper", "Right middle", "Right lower", "Left upper", "Left lower"), strict=True))
MAX_NAME_LENGTH = 100


def _strip_punctuation(text: str) -> str:
    return re.sub(r"[\W_]+", "", str(text).casefold())


_ANSWER_ALIASES = {_strip_punctuation(answer): answer for answer in ANSWERS} | {
    "ggo": "ground_glass",
    "groundglassopacity": "ground_glass",
    "reticularopacity": "reticular",
    "reticulation": "reticular",
    "honeycomb": "honeycombing",
}
_LOBE_ALIASES = {
    _strip_punctuation(alias): lobe for lobe, name in LOBE_NAMES.items() for alias in (lobe, name, f"{name} lobe")
}


def find_answer(text: str) -> str | None:
    return _ANSWER_ALIASES.get(_strip_punctuation(text))


def find_lobe(text: str) -> str | None:
    return _LOBE_ALIASES.get(_strip_punctuation(text))


def parse_answer(text: str, choices: tuple[str, ...] = ANSWERS) -> str:
    answer = find_answer(text)
    if answer is None or answer not in choices:
        raise LungCADError(f"{text!r} is not a pattern. Give one of: {', '.join(choices)}.")
    return answer


def parse_lobe(text: str) -> str:
    """Return a lobe's abbreviation. Empty text stays empty, for a lobe that is not known."""
    lobe = find_lobe(text) if text else ""
    if lobe is None:
        raise LungCADError(f"{text!r} is not a lobe. Give one of: {', '.join(LOBES)}.")
    return lobe


def normalise_text(text: str) -> str:
    """Return the text in Unicode's NFKC form, with single spaces."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).split())


def normalise_reader_name(name: str) -> str:
    """Return the same key for "Dr. Kim" and "dr kim", so that one reader never counts as two."""
    return normalise_text(name).casefold().replace(" ", "").replace(".", "")


def parse_reader(text: str | None) -> str:
    """Return a reader's name as it is stored."""
    name = normalise_text(text or "")
    if not normalise_reader_name(name) or len(name) > MAX_NAME_LENGTH:
        raise LungCADError(f"Give the reader's name or initials, in at most {MAX_NAME_LENGTH} characters.")
    return name
