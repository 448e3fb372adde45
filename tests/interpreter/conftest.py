import pytest

from tilewire import interpreter


@pytest.fixture
def interpreted():
    """Kernels run on the CPU in this process, with no world."""
    interpreter.activate()
    yield
    interpreter.deactivate()
