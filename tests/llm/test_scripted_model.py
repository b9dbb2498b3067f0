import json

import pytest

from harness.llm.errors import ContextOverflowError, ModelError
from harness.llm.types import Request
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
