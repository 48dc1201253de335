import pytest

from durabench.engines.model import engine
from durabench.records.errors import UntestableError


@pytest.fixture(autouse=True, scope="session")
def _can_record():
    try:
        engine.check_available()
    except UntestableError as error:
        pytest.skip(str(error))
