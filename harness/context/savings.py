"""Decides when shrinking the context saves money.

Every request pays to read old tokens from the cache. A reset ends that, but pays once to write all that
it keeps after its first edit, and risks a turn to fetch each output that it dropped. Nobody knows how many
turns are left, so this is the ski-rental rule: reset once the old tokens have cost, since they became old,
what the reset would. So a session that ends just afterwards loses no more than it had already paid for them.
"""

import math
from typing import Literal

from harness.context import compaction
from harness.context.context import Context
from harness.llm.adapter import Prices
from harness.llm.estimate import frame_tokens
from harness.llm.types import AssistantMessage

# Whatever it costs, the model keeps this much of its latest work whole: the longer of the two.
_RECENT_TURNS = 10
_RECENT_TOKENS = 12_000
_LEAST_SHARE = 0.2
"""Of the messages, to remove at a time. Each reset also costs the model its thinking, which has no price."""
_FETCH_CALL_TOKENS = 60

Saving = Literal["drop", "summarise"]


def first_recent(context: Context) -> int:
    """The index of the response at which recent work begins, or 0 if all of it is recent."""
    turns = tokens = 0
    for index in reversed(range(len(context.messages))):
        tokens += context.sizes[index].tokens - context.sizes[index].thinking
        if isinstance(context.messages[index], AssistantMessage):
            turns += 1
            if turns >= _RECENT_TURNS and tokens >= _RECENT_TOKENS:
                return index
    return 0


def best_saving(context: Context, prices: Prices, *, may_summarise: bool = True) -> Saving | None:
    """Return the kind of reset that saves the most now, or None if neither has paid for itself yet."""
    cut = first_recent(context)
    outputs = droppable = removable = turns = 0
    droppable_reads = removable_reads = 0
    for message, size in zip(context.messages[:cut], context.sizes, strict=False):
        outputs += size.outputs
        droppable += size.droppable
        removable += size.tokens - size.thinking - size.pinned
        if isinstance(message, AssistantMessage):
            turns += 1
            droppable_reads += droppable
            removable_reads += removable
    total = sum(size.tokens - size.thinking for size in context.sizes)
    frame = frame_tokens(context.system, context.tools)
    # Where the cache gives no discount, or writing it is free, both rates are the price of fresh input.
    read, write = prices.cache_read, max(prices.cache_write, prices.input)

    def refetching(kept: int) -> float:
        turn = (frame + kept) * read + _FETCH_CALL_TOKENS * prices.output
        return context.outputs.refetch_rate * (outputs * turn + droppable * write)

    gains: dict[Saving, float] = {}
    just_reset = context.cache_age == math.inf  # The thinking and the cache are both lost already.
    if outputs and (just_reset or droppable >= _LEAST_SHARE * total):
        kept = total - droppable
        stable = sum(size.tokens for size in context.sizes[: max(context.stable_prefixes, default=0)])
        # An expired cache is written again in any case, so nothing is lost, and less is written.
        expired = context.cache_age > prices.cache_lifetime
        cache = droppable * write if expired else (kept - stable) * (read - write)
        gains["drop"] = droppable_reads * read + cache - refetching(kept)
    summary = compaction.summary_tokens(total // 2)
    # A summary loses detail for good, so it must also be worth having once the outputs are gone.
    if may_summarise and removable - droppable - summary >= _LEAST_SHARE * (total - droppable) > 0:
        kept = total - removable + summary
        record = removable - droppable + min(droppable, outputs * compaction.EXCERPT_TOKENS)
        writing = record * prices.input + summary * prices.output
        saved = (removable_reads - summary * turns) * read
        gains["summarise"] = saved - kept * (write - read) - writing - refetching(kept)
    return max((saving for saving in gains if gains[saving] > 0), key=gains.__getitem__, default=None)
