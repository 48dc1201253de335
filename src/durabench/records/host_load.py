"""How busy the machine was while something was timed."""

from pydantic import BaseModel, ConfigDict


class HostLoad(BaseModel):
    """What other work was competing with one measurement."""

    model_config = ConfigDict(frozen=True)
