"""The engines that can crash a subject by themselves, by name."""

from durabench.engines.block.engine import BlockEngine
from durabench.engines.engine import Engine
from durabench.engines.live.engine import LiveEngine
from durabench.engines.model.engine import ModelEngine
from durabench.engines.mount.engine import MountEngine
from durabench.records.verdicts import EngineName

#: For each fault, the first engine here that can make it on the storage is the one that is used. The
#: plug engine is left out, because it needs a person to cut the power.
ENGINES: dict[EngineName, Engine] = {
    engine.name: engine for engine in (LiveEngine(), BlockEngine(), ModelEngine(), MountEngine())
}
