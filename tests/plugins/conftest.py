import pytest

from gemmtune.kernels.core.keys import registry


@pytest.fixture(autouse=True)
def _own_registry():
    before = dict(registry.KEY_TYPES)
    yield
    registry.KEY_TYPES.clear()
    for key_type in before.values():
        registry.register(key_type)
