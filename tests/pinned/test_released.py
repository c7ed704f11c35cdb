"""What a release offered is still there. More may have been added."""

import json
from pathlib import Path

import pytest

from tests.pinned.probes import PROBES

RELEASES = sorted(Path(__file__).parent.glob("*.json"))


@pytest.mark.parametrize("probe", PROBES)
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_it_is_as_released(release, probe):
    recorded = json.loads(release.read_text())[probe]
    current = json.loads(json.dumps(PROBES[probe]()))  # Tuples become lists, as they did in the file.
    assert recorded
    assert {name: current.get(name, "gone") for name in recorded} == recorded
