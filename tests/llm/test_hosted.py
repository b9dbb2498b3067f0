"""A paid provider. Run it with its key set: FARHAND_TEST_MODEL=anthropic:NAME pytest -m hosted"""

import os
import secrets

import pytest

from harness import Agent
from tests.llm.histories import png


@pytest.mark.hosted
async def test_a_hosted_model_runs_a_command_and_sees_a_picture(box):
    word = secrets.token_hex(4)
    await box.write_file(f"/tmp/{word}.png", png(200, 200).data)
    await box.write_file("/tmp/hosted-name", word.encode())
    agent = Agent(os.environ["FARHAND_TEST_MODEL"], sandbox=box, effort="low", max_turns=8)
    outcome = await agent.run(
        "/tmp/hosted-name holds a NAME. View /tmp/NAME.png. Say the name and its colour."
    )
    assert outcome.status == "finished", outcome.reason
    assert word in outcome.text
    assert "red" in outcome.text.lower()
