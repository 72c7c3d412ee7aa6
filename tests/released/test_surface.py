"""All that users of the release could name or parse is still there. More may be added."""

import json

import pytest

from tests.released.cases import FIXTURES, unpack
from tests.released.surface import surface


@pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")  # of so few rows
def test_nothing_of_the_released_surface_is_gone():
    unpack("models")
    released, today = json.loads((FIXTURES / "surface.json").read_text()), surface()
    gone = [
        f"{heading}: {fact}"
        for heading, facts in released.items()
        for fact in facts
        if fact not in today.get(heading, ())
    ]
    assert not gone, "\n".join(gone)
