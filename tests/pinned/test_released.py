"""Tests backward compatibility against the snapshot (VERSION.json) that `probes.py` recorded for each release.

Every recorded flag, API name, default, request hash and column must be unchanged. New ones may be added.
"""

import json
from pathlib import Path

import pytest

from tests.pinned.probes import PROBES

RELEASES = sorted(Path(__file__).parent.glob("*.json"))


@pytest.mark.parametrize("probe", PROBES)
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_every_recorded_entry_is_unchanged(release, probe):
    recorded = json.loads(release.read_text())[probe]
    current = json.loads(json.dumps(PROBES[probe]()))  # Tuples become lists, as they did in the file.
    assert recorded
    assert {name: current.get(name, "gone") for name in recorded} == recorded
