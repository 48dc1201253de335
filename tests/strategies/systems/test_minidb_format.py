import pytest
import torch

from durabench import blobs
from durabench.records.errors import BadInputError
from durabench.strategies import minidb_file
from tests.checkpoint.states import described, random_tensor


def test_a_dtype_that_minidb_lacks_goes_as_its_bits_in_a_valid_file(tmp_path):
    shapes = [(), (0, 3), (3,), (2, 4)]
    state = {str(shape): random_tensor(torch.bfloat16, shape) for shape in shapes}
    state["plain"] = torch.arange(3)
    with (tmp_path / "db").open("wb") as file:
        minidb_file.write_tensors(state, file)
    loaded = minidb_file.read_tensors(tmp_path / "db")
    assert described({name: tensor.clone() for name, tensor in loaded.items()}) == described(state)
    assert list(blobs.load(tmp_path / "db"))[-2:] == ["(2, 4):bits:bfloat16:2,4", "plain"]


@pytest.mark.parametrize("name", ["", "w:bits:bfloat16:2"])
def test_a_name_that_would_not_come_back_is_refused(name):
    with pytest.raises(BadInputError, match="--format torch"):
        minidb_file.check_layout({name: (torch.float32, (1,))})
