"""How each kind of stored folder has changed. A kind's format version is 1 plus its steps.

A step takes the fields of an older manifest, and its folder, and returns the fields of the next
version. It writes nothing. Code that reads a folder's other files asks `Manifest.stored_version`.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

Fields = dict[str, Any]


def _unquote_rows(fields: Fields, folder: Path) -> Fields:
    """Version 1 quoted bad rows and named visitors. Only their files and lines are kept."""
    examples = fields["audit"].get("examples", {})
    for reason, texts in examples.items():
        places = (re.match(r"([^'\"].*?:\d+): ['\"]", text) for text in texts)
        examples[reason] = [place[1] for place in places if place]
    return fields


def _run_with_terms(fields: Fields, folder: Path) -> Fields:
    """Events and a second stage start out with no effect, so a run that was calibrated can have
    them from its next training on. runs/version_1.py reads the weights.
    """
    fields["settings"]["model"] |= {"attention_width": None, "companions": 0}
    if not fields["settings"]["calibrate"] or not fields["settings"]["model"]["repeat_term"]:
        fields["settings"]["model"] |= {"events": False, "shortlist": 0}
    return fields


def _number_export(fields: Fields, folder: Path) -> Fields:
    """Version 1 knew neither its own number nor which list of blocks it was made with."""
    version = int(folder.name) if folder.name.isdecimal() else 0
    blocklist = "not recorded" if fields["blocked"] else ""
    return fields | {"version": version, "origin": version, "blocklist": blocklist}


# By `Manifest.kind`, oldest step first. tests/stored holds folders of each earlier version.
MIGRATIONS: dict[str, list[Callable[[Fields, Path], Fields]]] = {
    "prepared data": [_unquote_rows],
    # Version 2 keeps clicks. Its new fields have defaults, and its first update fills the store.
    "a nightly job's work": [lambda fields, _: fields],
    "a trained run": [_run_with_terms],
    "an exported model": [_number_export],
}
