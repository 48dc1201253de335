"""durabench's own writer as a strategy. Its code is in ``snippets/templates/durable.py.jinja``."""

# The snippet would import these on first use, which would be anew in every forked child.
import durabench.checkpoint.background
import durabench.checkpoint.reader  # noqa: F401
from durabench.snippets.snippet import LIBRARY_SNIPPETS
from durabench.strategies.contract import DURABLE_CALLS, RankSupport, StrategySpec
from durabench.strategies.snippet_strategy import builder


def spec(background: bool) -> StrategySpec:
    name = "durable+async" if background else "durable"
    snippet = LIBRARY_SNIPPETS[name]
    return StrategySpec(
        name,
        "torch",
        builder(snippet),
        copies=1 if background else 0,
        needs=DURABLE_CALLS,
        torch_files=True,
        libraries=("torch", "zlib-ng"),
        rank_support=RankSupport.SHARDED,
        snippet=snippet,
        proven=True,
        loader_verifies=True,
        source=snippet.source,
    )
