"""A ``ModelCheckpoint`` for ``lightning.pytorch`` whose checkpoints survive a crash."""

import lightning.pytorch

from durabench.integrations.common import guards
from durabench.integrations.common.lightning_callback import OVERRIDDEN, DurableCheckpointing

__all__ = ["ModelCheckpoint"]

guards.require_methods(lightning.pytorch.callbacks.ModelCheckpoint, *OVERRIDDEN)


# Lightning files a callback's state under its class's name. With the same name, this class and the
# stock one resume from each other's checkpoints.
class ModelCheckpoint(DurableCheckpointing, lightning.pytorch.callbacks.ModelCheckpoint):
    """Takes the place of the stock class, with the same arguments."""

    _package = lightning.pytorch
