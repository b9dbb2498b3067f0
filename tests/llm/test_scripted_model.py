import json

import pytest

from harness.llm.adapter import BilledAttempt, Delta, Prices, Retry
from harness.llm.errors import ContextOverflowError, ModelError
from harness.llm.types import Request, Usage
from harness.testing import ScriptedModel, bash, reply

REQUEST = Request("Be brief.", (), ())


async def test_a_list_plays_in_order_and_then_says_that_it_ran_out():
    model = ScriptedModel(
        [reply("Both  at once. ", bash("a"), bash("b", wait=0)), ContextOverflowError("big")]
    )
    deltas = []
    first, second = (await model.complete(REQUEST, deltas.append)).message.calls
    assert [delta.text for delta in deltas] == ["Both", "  at", " once.", " "]
    assert first.id != second.id
    assert json.loads(second.arguments) == {"command": "b", "wait": 0}
    with pytest.raises(ContextOverflowError):
        await model.complete(REQUEST, deltas.append)
    with pytest.raises(ModelError, match="no reply for request 3"):
        await model.complete(REQUEST, deltas.append)
    assert model.requests == [REQUEST] * 3


async def echo(request):
    return request.system


@pytest.mark.parametrize("script", [echo, lambda request: request.system])
async def test_a_function_sees_the_request(script):
    response = await ScriptedModel(script, cost=0.5).complete(REQUEST, lambda _: None)
    assert (response.message.text, response.cost) == ("Be brief.", 0.5)


async def test_a_billed_step_is_a_failed_attempt_at_the_models_prices():
    usage = Usage(input_tokens=111, cache_write_tokens=10, cache_read_tokens=100, output_tokens=1000)
    prices = Prices(input=1, cache_write=2, cache_read=3, output=4)
    model = ScriptedModel(
        [BilledAttempt(usage), BilledAttempt(usage, 7), reply("Done.", usage=usage)], prices=prices
    )
    seen = []
    assert (await model.complete(REQUEST, seen.append)).cost == 4321
    assert [type(event) for event in seen] == [BilledAttempt, Retry, BilledAttempt, Retry, Delta]
    assert (seen[0].cost, seen[2].cost) == (4321, 7)
