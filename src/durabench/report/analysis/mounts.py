"""Says which targets are network mounts, and what their ``MountFacts`` add up to."""

from durabench.records.schema import MountFacts, Target
from durabench.records.targets import is_remote


def on_network(target: Target) -> bool:
    """Whether a flush there may end in a client's cache, and so must not be called durable."""
    return bool(target.mount) or (is_remote(target) and not target.image)


def drops_directory_flush(facts: MountFacts) -> bool:
    """Whether a rename survives the server's power cut only if the file is flushed after it."""
    return facts.survives_power_cut is False and bool(facts.survives_with_second_flush)
