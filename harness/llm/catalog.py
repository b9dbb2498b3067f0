"""What is known of a model before asking it: its window and prices, from genai-prices' offline data."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from harness.llm.adapter import Prices
from harness.llm.endpoint import Endpoint
from harness.llm.types import Usage

# Nobody hosts these for themselves, so an unknown server that offers one is a gateway to its maker.
_CLOSED = r"claude-|gpt-\d|o\d(-|$)|gemini-"
# The price data says nothing of pictures. Any other text-only model is found out when it refuses one.
_TEXT_ONLY = r"gpt-3\.5|gpt-oss|\bo[13]-mini|deepseek-(chat|reasoner|coder|r1|v3)|qwen[\d.]*-coder|codestral"


@dataclass(frozen=True, slots=True)
class Listing:
    context_window: int | None = None
    price: Callable[[Usage], float] | None = None
    """The exact cost of a request, with any surcharge for its length or its time of day."""
    prices: Prices | None = None


def reads_only_text(model: str) -> bool:
    return re.search(_TEXT_ONLY, model, re.IGNORECASE) is not None


def look_up(model: str, endpoint: Endpoint) -> Listing:
    """An open model on a server of one's own is not listed: its price and window there are its own."""
    bare = model.rpartition("/")[2]
    closed = re.match(_CLOSED, bare)
    if endpoint.loopback and not closed:
        return Listing()
    with suppress(LookupError):
        return _listing(model, str(endpoint))
    with suppress(LookupError):
        if closed:
            return _listing(bare, None)
    return Listing()


def _listing(model: str, url: str | None) -> Listing:
    import genai_prices

    found = genai_prices.calc_price(genai_prices.Usage(input_tokens=1), model, provider_api_url=url)

    def price(usage: Usage) -> float:
        # Like ours, its count of input tokens includes those read from and written to the cache.
        counts = genai_prices.Usage(**usage.model_dump())
        return float(found.model.calc_price(counts, found.provider).total_price)

    # The data lists some models with no price, which is not to say that they are free.
    if not found.total_price:
        return Listing(found.model.context_window)
    prices = Prices(
        input=price(Usage(input_tokens=1)),
        cache_write=price(Usage(input_tokens=1, cache_write_tokens=1)),
        cache_read=price(Usage(input_tokens=1, cache_read_tokens=1)),
        output=price(Usage(output_tokens=1)),
    )
    return Listing(found.model.context_window, price, prices)
