"""The two errors that durabench shows as a plain message, with no traceback."""


class BadInputError(Exception):
    """The user asked for something that cannot be done.

    The message names the cause and the way out. The command line prints it, and exits with status 2.
    """


class UntestableError(Exception):
    """A fault cannot be made here. The search is recorded as ``untested``, which is never a pass."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason, remedy)
        self.reason = reason
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.reason} {self.remedy}"
