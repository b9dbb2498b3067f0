import subprocess
import sys

import pytest

from harness.errors import UsageError
from harness.llm import open_adapter
from harness.llm.catalog import look_up
from harness.llm.endpoint import ModelEndpoint
from harness.llm.errors import ModelAccessError
from harness.llm.vendors import OPENAI
from harness.testing.servers import SERVERS, HttpFault
from tests.llm.histories import ask


@pytest.mark.parametrize(
    ("spec", "options", "words"),
    [
        ("gpt-5", {}, "WIRE:NAME"),
        ("ollama:qwen3", {}, "anthropic, openai, openai-chat"),
        ("openai:", {}, "WIRE:NAME"),
        ("anthropic:m", {"effort": "none"}, "low, medium, high"),
        ("openai:m", {"context_window": 0}, "positive"),
        ("openai:m", {"base_url": "localhost:8000"}, "base URL"),
        ("openai:m", {"base_url": "http://localhost:port"}, "base URL"),
    ],
)
def test_a_bad_argument_is_refused_at_once(spec, options, words):
    with pytest.raises(UsageError, match=words):
        open_adapter(spec, **options)


def test_a_missing_key_names_its_variable(wire):
    with pytest.raises(ModelAccessError, match=f"Set {wire.removesuffix('-chat').upper()}_API_KEY"):
        open_adapter(f"{wire}:m")


def test_a_mangled_key_is_refused_without_being_shown():
    with pytest.raises(ModelAccessError, match="OPENAI_API_KEY") as raised:
        open_adapter("openai:m", api_key="“hunter2”")
    assert "hunter2" not in str(raised.value)


async def test_the_key_and_the_url_come_from_the_sdks_variables(wire, monkeypatch):
    vendor = wire.removesuffix("-chat").upper()
    async with SERVERS[wire](["Welcome."], key="open-sesame", name="qwen3:8b") as server:
        monkeypatch.setenv(f"{vendor}_API_KEY", "open-sesame\r\n")
        monkeypatch.setenv(f"{vendor}_BASE_URL", f"http://127.0.0.1:{server.port}/v1/")
        adapter = open_adapter(server.model)
        assert (await ask(adapter)).message.text == "Welcome."
        assert server.last_body["model"] == "qwen3:8b"
        await adapter.aclose()


@pytest.mark.parametrize(
    ("model", "url", "priced"),
    [
        ("gpt-5", OPENAI.url, True),
        ("gpt-unheard-of", OPENAI.url, False),
        ("deepseek-chat", "https://api.deepseek.com", True),
        ("anthropic/claude-haiku-4-5", "https://gateway.example", True),
        ("deepseek-chat", "https://gpu.example", False),
        ("gpt-oss-20b", "http://localhost:11434/v1", False),
    ],
)
def test_a_price_is_known_only_where_it_applies(model, url, priced):
    assert (look_up(model, ModelEndpoint(OPENAI, url, "")).price is not None) == priced


def test_only_the_sdk_in_use_is_imported(dead_port):
    code = """
import sys, threading
from harness.llm import open_adapter
heavy = {"anthropic", "openai", "genai_prices"}
assert not heavy & set(sys.modules)
open_adapter("openai-chat:local", base_url=sys.argv[1])
for thread in set(threading.enumerate()) - {threading.current_thread()}:
    thread.join()
assert heavy & set(sys.modules) == {"openai"}
"""
    subprocess.run([sys.executable, "-c", code, f"http://127.0.0.1:{dead_port}"], check=True)


async def test_a_query_in_the_base_url_is_sent_and_never_shown(wire):
    class Gateway(SERVERS[wire]):
        async def respond(self, path, headers, body):
            assert path.endswith("?token=hunter2hunter2")
            return await super().respond(path, headers, body)

    async with Gateway(["Welcome.", HttpFault(401, "Bad token hunter2hunter2")]) as server:
        adapter = open_adapter(
            server.model, base_url=f"http://127.0.0.1:{server.port}/v1/?token=hunter2hunter2"
        )
        assert (await ask(adapter)).message.text == "Welcome."
        with pytest.raises(ModelAccessError) as raised:
            await ask(adapter)
        assert "hunter2" not in str(raised.value)
        await adapter.aclose()


def test_an_agent_imports_the_sdk_only_once_its_sandbox_is_booting(dead_port):
    code = """
import asyncio, sys, threading
from harness import Agent
from harness.sandbox import Hooks

def imported():
    for thread in threading.enumerate():
        if thread.name.startswith("farhand-model"):
            thread.join()
    return {"docker", "openai"} & set(sys.modules)

async def main():
    seen = []
    hooks = Hooks(booting=lambda: seen.append(imported()))
    async with Agent("openai-chat:m", base_url=sys.argv[1], workspace=False, hooks=hooks) as agent:
        assert imported() == set()
        await agent.start()
    assert seen == [{"docker", "openai"}]

asyncio.run(main())
"""
    subprocess.run([sys.executable, "-c", code, f"http://127.0.0.1:{dead_port}"], check=True)
