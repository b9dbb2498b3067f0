"""Looks up a model's context window and prices in the offline data of the genai-prices package."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from harness.llm import quirks
from harness.llm.adapter import Prices
from harness.llm.endpoint import ModelEndpoint
from harness.llm.types import Usage


@dataclass(frozen=True, slots=True)
class CatalogEntry:
    """What the price data says of one model. What it does not say is None."""

    context_window: int | None = None
    price: Callable[[Usage], float] | None = None
    """The exact cost of a request, with any surcharge for its length or its time of day."""
    prices: Prices | None = None


def reads_only_text(model: str) -> bool:
    """Whether the model's name is of a family that is known to take no pictures."""
    return re.search(quirks.TEXT_ONLY, model, re.IGNORECASE) is not None


def look_up(model: str, endpoint: ModelEndpoint) -> CatalogEntry:
    """Return the model's entry at this endpoint, or an empty one if it is not listed.

    A self-hosted open model is never listed, since its price and window depend on who runs it.
    """
    # A gateway puts the maker before a slash. Bedrock puts a region and the maker before dots.
    bare = re.sub(r"^([a-z-]+\.)+(?=claude-|gpt-)", "", model.rpartition("/")[2])
    closed = re.match(quirks.CLOSED_MODELS, bare, re.IGNORECASE)
    places: list[tuple[str, dict[str, Any]]] = []
    if cloud := endpoint.vendor.cloud:
        places += [(name, {"provider_id": cloud.price_list}) for name in (model, model.rpartition("/")[2])]
    elif closed or not endpoint.is_loopback:
        places.append((model, {"provider_api_url": str(endpoint)}))
    if closed:
        places.append((bare, {}))
    found = []
    for name, place in places:
        with suppress(LookupError):
            found.append(_catalog_entry(name, place))
    # A reseller's entry may lack the window that the maker's has.
    window = next(filter(None, (listing.context_window for listing in found)), None)
    return replace(found[0], context_window=window) if found else CatalogEntry()


def _catalog_entry(model: str, place: dict[str, Any]) -> CatalogEntry:
    import genai_prices

    found = genai_prices.calc_price(genai_prices.Usage(input_tokens=1), model, **place)

    def price(usage: Usage) -> float:
        # Like ours, its count of input tokens includes those read from and written to the cache.
        counts = genai_prices.Usage(**usage.model_dump())
        return float(found.model.calc_price(counts, found.provider).total_price)

    # The data lists some models with no price, which is not to say that they are free.
    if not found.total_price:
        return CatalogEntry(found.model.context_window)
    prices = Prices(
        input=price(Usage(input_tokens=1)),
        cache_write=price(Usage(input_tokens=1, cache_write_tokens=1)),
        cache_read=price(Usage(input_tokens=1, cache_read_tokens=1)),
        output=price(Usage(output_tokens=1)),
    )
    return CatalogEntry(found.model.context_window, price, prices)
