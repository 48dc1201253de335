"""Turns a strategy for one process into one for many ranks.

The protocol that commits the ranks' shards is in ``snippets/templates/sharded.py.jinja``.
"""

from dataclasses import replace

from durabench.records.errors import BadInputError
from durabench.strategies.contract import RankSupport, StrategySpec
from durabench.strategies.snippet_strategy import builder

#: An entry in ``StrategySpec.needs``: every rank must see the same directory.
SHARED = "sharing one directory between hosts"


def over_ranks(spec: StrategySpec) -> StrategySpec:
    """Return the strategy as several ranks run it, or raise ``BadInputError`` if they cannot."""
    if spec.rank_support is RankSupport.COLLECTIVE:
        return spec
    if spec.rank_support is RankSupport.COLLECTIVE_IN_ONE_DIRECTORY:
        return replace(spec, needs=spec.needs | {SHARED})
    if spec.rank_support is RankSupport.SHARDED and spec.snippet:
        snippet = replace(spec.snippet, sharded=True)
        return replace(
            spec,
            build=builder(snippet),
            keeps=spec.keeps * snippet.slots,
            snippet=snippet,
            source=snippet.source,
        )
    raise BadInputError(
        f"{spec.name} runs in one process only. With several ranks, choose a recipe, durable, "
        "dcp or your own class."
    )
