"""What a release offered is still there. More may have been added."""

import json
from pathlib import Path

import pytest

from tests.pinned.probes import PROBES


@pytest.mark.parametrize("probe", PROBES)
@pytest.mark.parametrize("release", sorted(Path(__file__).parent.glob("*.json")), ids=lambda path: path.stem)
def test_it_is_as_released(release, probe):
    recorded, found = json.loads(release.read_text())[probe], json.loads(json.dumps(PROBES[probe]()))
    assert recorded and {name: found.get(name, "gone") for name in recorded} == recorded
