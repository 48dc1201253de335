"""The error for a checkpoint that is not what was saved."""


class DamagedCheckpointError(RuntimeError):
    """The file is incomplete, or fails a checksum. ``tensors`` names the damaged tensors, if known."""

    def __init__(self, message: str, tensors: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.tensors = tensors
