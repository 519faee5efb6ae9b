"""Which old tool results the retention strategy clears."""

import math
from collections.abc import Sequence

from ctxstream.processors.compaction.forecast import Forecast
from ctxstream.processors.ledger.ledger import Ledger


def boundaries_to_try(ledger: Ledger, old: Sequence[Forecast]) -> list[int]:
    """Values for `Memory.cleared`, from the one that clears least. `old` is sorted by age."""
    strategy, cleared = ledger.state.settings.tool_response_retention_strategy, ledger.memory.cleared
    ends = [cleared, *(one.entry.end + 1 for one in old if one.entry.is_tool_use and one.entry.end >= cleared)]
    if strategy.type == "progressive":
        return [ends[math.ceil(stage * (len(ends) - 1))] for stage in strategy.stages]
    if strategy.type == "keep_all":
        return [cleared]
    questions = [entry.position for entry in ledger.entries if entry.is_question]
    oldest_spared = questions[-strategy.turns] if len(questions) >= strategy.turns else 0
    return [max(end for end in ends if end <= max(oldest_spared + 1, cleared))]
