"""Final weights and every logged value equal those of `Model.fit`."""

import pytest

from tests.parity import catalog
from tests.parity.verdicts import faults

pytestmark = pytest.mark.parity
RUNS = [
    pytest.param(pack, way, id=f"{kind.name}-{pack.name}-{way}", marks=() if quick else pytest.mark.slow)
    for kind in catalog.KINDS
    for pack, quick in catalog.packs(kind)
    for way in pack.ways
]


@pytest.mark.parametrize(("pack", "way"), RUNS)
def test_same_as_model_fit(pack, way):
    found = faults(pack.build, pack.cases, way)
    assert not found, "\n" + "\n".join(found)
