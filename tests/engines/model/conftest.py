import pytest

from durabench.engines.model.runs import check_available
from durabench.records.errors import UntestableError


@pytest.fixture(autouse=True, scope="session")
def _can_record():
    try:
        check_available()
    except UntestableError as error:
        pytest.skip(str(error))
