"""Puts a bank on a GPU for the timed saves, so that their times include the copy to the host.

Only a child process may call these. CUDA cannot be used in a fork of a process that has started it.
"""

import re
from collections import Counter
from collections.abc import Mapping

import torch

from durabench.banks.spec import BankSpec
from durabench.records.errors import BadInputError
from durabench.records.names import quoted
from durabench.records.schema import HOST
from durabench.records.sizes import format_size
from durabench.system.processes.symptoms import harness_work

#: The bank, or what a loader returns, and one more copy that a strategy may make on the way.
_COPIES = 2


def parse_device(name: str) -> str:
    device = name.strip().lower()
    if not re.fullmatch(rf"{HOST}|cuda(:(0|[1-9][0-9]?))?", device):
        raise BadInputError(
            f"Unknown device {quoted(name)}. Give cpu, cuda, or one such as cuda:1."
        )
    return device


def check_device(bank: BankSpec, ranks: int, local_ranks: range) -> None:
    """Refuse a GPU that is not there, or that has no room for the shards of this host's ranks."""
    way_out = "Drop --device to keep the bank in the host's memory."
    if torch.version.cuda is None and torch.version.hip is None:
        raise BadInputError(
            f"--device {bank.device} needs a GPU and a CUDA build of torch, and this build is "
            f"{torch.__version__}. {way_out}"
        )
    count, index = torch.cuda.device_count(), torch.device(bank.device).index
    if not count or (index or 0) >= count:
        raise BadInputError(
            f"--device {bank.device} names a GPU that is not there: torch sees {count}. "
            f"Check nvidia-smi and CUDA_VISIBLE_DEVICES. {way_out}"
        )
    for gpu, shards in Counter(_gpu_of(bank.device, rank) for rank in local_ranks).items():
        needed_bytes = _COPIES * bank.size_bytes // ranks * shards
        free_bytes, _ = torch.cuda.mem_get_info(gpu)
        if needed_bytes > free_bytes:
            raise BadInputError(
                f"The {format_size(bank.size_bytes)} bank needs {format_size(needed_bytes)} on "
                f"cuda:{gpu}, and {format_size(free_bytes)} is free. Try a smaller --size."
            )


class Placement:
    """Where a timed process keeps its tensors. This one leaves them in the host's memory."""

    def placed(self, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return the state as a training job would hand it to ``save``."""
        return state

    def arrive(self, loaded: object) -> None:
        """Bring what a loader returned to where training needs it."""

    def wait(self) -> None:
        """Wait for the work that training's next step would have to wait for."""


class OnDevice(Placement):
    """Keeps a copy of the bank on a device. The copy is reused, as a model's parameters are."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._driver = device, torch.get_device_module(device)
        self._tensors: dict[str, torch.Tensor] = {}
        self._driver.set_device(device)
        # This starts the driver, which takes longer than a small save or load.
        self._scalar = torch.zeros(1, device=device)
        self.wait()

    @harness_work("put the bank on the GPU")
    def placed(self, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        for name, tensor in state.items():
            if name not in self._tensors:
                self._tensors[name] = torch.empty_like(tensor, device=self._device)
            self._tensors[name].copy_(tensor)
        self._driver.synchronize(self._device)
        return dict(self._tensors)

    @harness_work("copy what was loaded to the GPU")
    def arrive(self, loaded: object) -> None:
        # Some loaders restore each tensor's device and some do not. All must pay for the same copy.
        for tensor in loaded.values() if isinstance(loaded, Mapping) else ():
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                tensor.to(self._device)
        self._driver.synchronize(self._device)

    def wait(self) -> None:
        # This read queues behind the work on training's stream. A copy on a stream of the saver's own
        # does not hold training up, and so must not count.
        self._scalar.item()


def placement_of(shard: BankSpec) -> Placement:
    if shard.device == HOST:
        return Placement()
    with harness_work("start the GPU"):
        return OnDevice(torch.device("cuda", _gpu_of(shard.device, shard.rank)))


def _gpu_of(device: str, rank: int) -> int:
    """With no GPU named, the ranks take them in turn."""
    index: int | None = torch.device(device).index
    return rank % torch.cuda.device_count() if index is None else index
