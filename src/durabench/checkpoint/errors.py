"""The errors for a file that is not what was saved."""


class DamagedCheckpointError(RuntimeError):
    """The file is incomplete, or fails a checksum. ``tensors`` names the damaged tensors, if known."""

    def __init__(self, message: str, tensors: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.tensors = tensors


class NotACheckpointError(ValueError):
    """The file may be healthy, but it is of another kind, such as a gzip file or a plain pickle."""
