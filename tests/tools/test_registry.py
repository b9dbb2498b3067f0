import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.errors import UsageError
from harness.llm.types import Call
from harness.tools import Bash, Invalid, Parameters, Plan, Tool, ToolRegistry, default_tools, text_output
from tests.tools.calls import REGISTRY, call, text


def raw(arguments, name="Bash", **fields):
    return Call.model_construct(id="1", name=name, arguments=arguments, **fields)


def test_bash_is_one_merged_command_with_a_timeout():
    plan = REGISTRY.translate(call("Bash", command="make", timeout=None, wait=5))
    command = plan.operations[0].command
    assert (plan.title, plan.wait) == ("make", 5)
    assert (command.script, command.timeout_seconds, command.merge_output) == ("make", 1800, True)


def test_with_no_shell_a_command_is_an_argv():
    registry = ToolRegistry([Bash(shell="")])
    plan = registry.translate(call("Bash", command="/app 'two words'"))
    assert plan.operations[0].command.argv.arguments == ["/app", "two words"]
    assert "quotation" in registry.translate(call("Bash", command="/app 'open")).reason


def test_raw_line_breaks_in_json_are_understood():
    assert REGISTRY.title(raw('{"command": "a\nb"}')) == "a\nb"


BAD_CALLS = {
    "cut off": raw('{"command": "rm -r build"}', cut_off=True),
    "not valid JSON": raw('{"command": "ls'),
    "recursion": raw("[" * 100_000),
    "not null": raw("null"),
    "not an array": raw("[1]"),
    "`command`: it is required": raw(""),
    "The tools are: Bash, Terminal, ViewImage, SkillUse": raw("{}", name="ba\ud800sh"),
    "lone surrogate": raw('{"command": "\\ud800"}'),
    "NUL": call("Bash", command="a\0b"),
    "it is empty": call("ViewImage", path=" "),
    "`cwd`: there is no such argument": call("Bash", command="ls", cwd="/"),
    "valid string": call("Bash", command=["ls"]),
    "valid number": call("Bash", command="ls", timeout=True),
    "greater than 0": call("Bash", command="ls", timeout=0),
    "86400": call("Bash", command="ls", timeout=600_000),
    "finite": raw('{"command": "ls", "wait": 1e999}'),
    "2 MiB": call("Bash", command="x" * 3_000_000),
    "The skills are: charts": call("SkillUse", name="../etc"),
}


@pytest.mark.parametrize("words", BAD_CALLS)
def test_a_bad_call_gets_a_short_useful_error(words):
    reason = REGISTRY.translate(BAD_CALLS[words]).reason
    assert words in reason
    assert len(reason.encode()) < 1000
    assert len(REGISTRY.title(BAD_CALLS[words])) <= 200


values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(), st.lists, max_leaves=3
)


@given(
    st.sampled_from(["Bash", "Terminal", "ViewImage", "SkillUse"]),
    st.dictionaries(st.sampled_from(["command", "timeout", "wait", "path", "name"]), values, max_size=2),
)
def test_no_arguments_make_a_built_in_tool_raise(name, arguments):
    outcome = REGISTRY.translate(raw(json.dumps(arguments), name))
    assert isinstance(outcome, Plan) or "fault of its own" not in outcome.reason


class Note(Parameters):
    title: str
    tags: tuple[str, ...] = ()


class Notes(Tool[Note]):
    name = "Notes"
    description = "Takes a note."
    parameters = Note

    def plan(self, arguments):
        if arguments.title == "raise":
            raise KeyError("a secret")
        return None if arguments.title == "none" else Plan(" ".join(arguments.tags), [])

    def report(self, arguments, states):
        return text_output({"blank": " "}[arguments.title])


def test_a_hosts_tool_gets_a_compact_schema_and_typed_arguments():
    registry = ToolRegistry([Notes()])
    assert registry.schemas[0].parameters["properties"]["title"] == {"type": "string"}
    assert "title" not in registry.schemas[0].parameters
    assert registry.title(call("Notes", title="t", tags=["a", "b"])) == "a b"
    assert text(registry.format(call("Notes", title="blank"), [])) == "[No output.]"


def test_a_faulty_translator_gives_an_error_and_its_message_stays_on_the_host(caplog):
    registry = ToolRegistry([Notes()])
    reason = registry.translate(call("Notes", title="raise")).reason
    assert "KeyError" in reason
    assert "a secret" not in reason
    assert "a secret" in caplog.text
    assert isinstance(registry.translate(call("Notes", title="none")), Invalid)
    assert registry.format(call("Notes", title="other"), []).is_error


def test_a_call_outlives_its_tool():
    assert "no longer" in text(REGISTRY.format(call("Notes", title="t"), []))


def test_the_host_picks_the_tools():
    assert [tool.schema.name for tool in default_tools(sees_images=False)] == ["Bash", "Terminal"]
    with pytest.raises(UsageError, match="Two tools"):
        ToolRegistry([Bash(), Bash()])
