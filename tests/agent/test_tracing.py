"""In a process of its own, since a tracer provider can be set only once."""

import json
import subprocess
import sys

PROGRAM = """
import asyncio, json
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from harness import Agent, SandboxSpec
from harness.testing import ScriptedModel, bash

exporter, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(export.SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
model = ScriptedModel([bash("echo private; exit 3"), "Done."])
asyncio.run(Agent(model, sandbox=SandboxSpec(engine="host"), keep=False).run("private"))
print(json.dumps([json.loads(span.to_json()) for span in exporter.get_finished_spans()]))
"""


def test_turns_calls_and_operations_are_spans_inside_the_run_and_hold_no_text():
    printed = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True)
    *inner, run = json.loads(printed.stdout)
    named = {span["name"]: span for span in inner}

    assert printed.stderr == ""
    assert run["attributes"]["farhand.run.status"] == "finished"
    assert {span["parent_id"] for span in inner} == {run["context"]["span_id"]}
    assert [span["attributes"]["farhand.turn"] for span in inner if span["name"].startswith("chat")] == [1, 2]
    assert named["execute_tool Bash"]["attributes"]["gen_ai.tool.name"] == "Bash"
    assert named["operation command"]["attributes"]["process.exit.code"] == 3
    assert "private" not in printed.stdout
