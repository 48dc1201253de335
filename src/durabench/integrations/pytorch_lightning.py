"""A ``ModelCheckpoint`` for ``pytorch_lightning`` whose checkpoints survive a crash."""

import pytorch_lightning

from durabench.integrations.common import guards
from durabench.integrations.common.lightning_callback import OVERRIDDEN, DurableCheckpointing

__all__ = ["ModelCheckpoint"]

guards.require_methods(pytorch_lightning.callbacks.ModelCheckpoint, *OVERRIDDEN)


# Lightning files a callback's state under its class's name. With the same name, this class and the
# stock one resume from each other's checkpoints.
class ModelCheckpoint(DurableCheckpointing, pytorch_lightning.callbacks.ModelCheckpoint):
    """Takes the place of the stock class, with the same arguments."""

    _package = pytorch_lightning
