"""durabench's versions of the three systems. Their code is in ``snippets/templates/``."""

from durabench.snippets.snippet import KEPT, LIBRARY_SNIPPETS
from durabench.strategies.contract import DURABLE_CALLS, StrategySpec
from durabench.strategies.snippet_strategy import builder


def spec(
    name: str, format_name: str = "torch", serializer: str = "torch", copies: int = 0
) -> StrategySpec:
    """``serializer`` is the distribution that writes the format, whose version goes in the result."""
    snippet = LIBRARY_SNIPPETS[name]
    return StrategySpec(
        name,
        format_name,
        builder(snippet),
        keeps=KEPT,
        copies=copies,
        needs=DURABLE_CALLS - {"rename"} if name == "saver" else DURABLE_CALLS,
        libraries=(serializer, "zlib-ng"),
        snippet=snippet,
        proven=True,
        loader_verifies=True,
        source=snippet.source,
    )
