"""What a collection stores about a scan. Its patient is a keyed hash, whose key is in the collection's directory."""

import hashlib
import hmac
import os
import secrets
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lungcad_core.annotation.store import Store
from lungcad_core.annotation.vocabulary import normalise_text
from lungcad_core.errors import LungCADError
from lungcad_core.files import write_atomically
from lungcad_core.imaging.scan import ScanDetails

KEY_FILE_TEMPLATE = "lungcad-{}.key"
PRIVATE_MODE = stat.S_IRUSR | stat.S_IWUSR


class ScanDescription(NamedTuple):
    """Text that the user has entered for a scan. Each non-empty field takes precedence over the scan's tags."""

    patient: str = ""
    scanner: str = ""
    site: str = ""


def record_scan(
    store: Store, scan: str, details: ScanDetails, description: ScanDescription, may_revert: bool = True
) -> bool:
    """Store the facts of the scan with this fingerprint. Its tags only fill in facts that are missing.

    Unless `may_revert`, values that have since been corrected are skipped. Returns whether none was skipped.
    """
    patient, scanner, site = map(normalise_text, description)
    facts = {name: value for name, value in (("scanner", scanner), ("site", site)) if value}
    identity = patient or ("" if store.get_fact(scan, "identified") else details.patient_id)
    if patient or not store.get_fact(scan, "patient") or (identity and find_key(store)):
        pseudonym = compute_pseudonym(ensure_key(store), (identity or scan).casefold())
        if identity:
            facts["patient"] = pseudonym
            store.set_fact(scan, "identified", True)
        else:
            store.append_log_row("facts", scan, "patient", pseudonym, is_initial=True)
    accepted_facts = {
        name: value for name, value in facts.items() if may_revert or not store.is_superseded(scan, name, value)
    }
    for name, value in accepted_facts.items():
        store.set_fact(scan, name, value)
    tags = {"scanner": details.scanner, "kernel": details.kernel, "thickness_mm": details.thickness_mm}
    if details.site and (key := find_key(store)):  # An institution's name helps to identify its patients.
        tags["site"] = f"Site {compute_pseudonym(key, normalise_text(details.site).casefold())[:6]}"
    for name, tag in tags.items():
        if tag and not store.get_fact(scan, name):
            store.append_log_row("facts", scan, name, tag, is_initial=True)
    return accepted_facts == facts


def compute_pseudonym(key: bytes, text: str) -> str:
    return hmac.new(key, text.encode(), "sha256").hexdigest()[:16]


def ensure_key(store: Store) -> bytes:
    """Return the collection's key, which is created if the collection has never had one."""
    key = find_key(store) or _create_key(store)
    store.set_fact("collection", f"key {_compute_key_id(key)}", True)
    return key


def set_key_permissions(directory: Path) -> None:
    """Make world-readable keys private. A key that is readable only by its group was shared deliberately."""
    for path in directory.glob(KEY_FILE_TEMPLATE.format("*")):
        with suppress(OSError):  # It belongs to another user.
            if path.stat().st_mode & stat.S_IROTH:
                path.chmod(PRIVATE_MODE)


def get_key_ids(store: Store) -> set[str]:
    """Return the IDs of the keys from which the collection's pseudonyms were derived."""
    names = store.execute_sql("SELECT name FROM facts WHERE subject = 'collection' AND name LIKE 'key %'")
    return {name.removeprefix("key ") for (name,) in names}


def find_key(store: Store) -> bytes | None:
    """Return a key of this collection. A new collection adopts any in its directory, so that they can be merged."""
    key_ids = get_key_ids(store)
    for path in sorted(store.path.parent.glob(KEY_FILE_TEMPLATE.format("*"))):
        with suppress(OSError):
            key = path.read_bytes()
            key_id = _compute_key_id(key)
            if key_id in key_ids or (not key_ids and path.name == KEY_FILE_TEMPLATE.format(key_id)):
                return key
    return None


def _compute_key_id(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:8]


def _create_key(store: Store) -> bytes:
    directory = store.path.parent
    if key_ids := get_key_ids(store):
        raise LungCADError(
            f"Adding a scan needs the key file {KEY_FILE_TEMPLATE.format(min(key_ids))}, which cannot be read in this "
            "folder. Copy it from beside the original collection, or have its owner let you read it. Labelling needs "
            "no key.",
            directory,
        )
    key = secrets.token_hex(32).encode()
    with write_atomically(directory / KEY_FILE_TEMPLATE.format(_compute_key_id(key))) as temporary_path:
        temporary_path.touch(PRIVATE_MODE)
        with temporary_path.open("wb") as file:
            file.write(key)
            file.flush()
            os.fsync(file.fileno())
    return key
