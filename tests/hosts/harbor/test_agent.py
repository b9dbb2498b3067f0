import json

import pytest
from harbor.environments.docker.docker import DockerEnvironment
from harbor.utils.trajectory_validator import TrajectoryValidator

from harness.errors import UsageError
from harness.integrations.harbor import FarhandAgent
from harness.llm.types import Call
from harness.testing import bash, call, reply
from harness.testing.servers import ChatServer, HttpFault, MessagesServer, ResponsesServer
from tests.hosts.harbor.tasks import AGENT, SOLUTION, reward

KEY = "key-for-the-host-alone"


async def attempt(tasks, task, server, provider="openai", **options):
    """The trial's result, and its trajectory once Harbor's validator has passed it."""
    async with server:
        trial = await tasks.trial(
            task,
            import_path=AGENT,
            model_name=f"{provider}/test-model",
            base_url=server.url,
            env={f"{provider.upper()}_API_KEY": KEY},
            kwargs=options,
        )
        result = await trial.run()
    path, validator = trial.paths.agent_dir / "trajectory.json", TrajectoryValidator()
    assert validator.validate(path), validator.get_errors()
    return result, json.loads(path.read_text())


def answers(step):
    return {each["source_call_id"]: each for each in step["observation"]["results"]}


@pytest.mark.parametrize(
    ("provider", "server"),
    [("anthropic", MessagesServer), ("openai", ResponsesServer), ("deepseek", ChatServer)],
)
async def test_the_agent_solves_a_task_as_the_tasks_user_with_no_key_in_the_sandbox(tasks, provider, server):
    task = tasks.write(agent='user = "nobody"', check='[ "$(stat -c %U /tmp/sorted)" = nobody ]')
    server = server([reply("Sorting.", bash(f"{SOLUTION}; env")), "Sorted."], key=KEY)
    result, trajectory = await attempt(tasks, task, server, provider)
    assert (result.exception_info, reward(result)) == (None, 1)
    system, user, working, done = trajectory["steps"]
    assert system["message"] == server.requests[0].system
    assert (user["message"], done["message"]) == ("Sort /app/words into /tmp/sorted.", "Sorted.")
    (answer,) = answers(working).values()
    assert "PATH=" in answer["content"]
    assert KEY not in json.dumps(trajectory)
    tokens = working["metrics"]["prompt_tokens"] + done["metrics"]["prompt_tokens"]
    assert (
        result.agent_result.n_input_tokens == trajectory["final_metrics"]["total_prompt_tokens"] == tokens > 0
    )


async def test_a_trajectory_holds_pictures_bad_calls_and_late_results_and_cannot_be_replaced(tasks):
    slow = bash("until [ -e /tmp/go ]; do sleep 0.01; done; echo at last", wait=0)
    bad, look = Call(id="bad", name="Bash", arguments="[1]"), call("ViewImage", path="/tmp/dot.ppm")
    steps = iter(
        [
            bash(r"printf 'P6 1 1 255\n\377\0\0' >/tmp/dot.ppm; echo '{}' >/logs/agent/trajectory.json"),
            reply(look, bad),
            slow,
            bash("touch /tmp/go"),
        ]
    )
    _, trajectory = await attempt(tasks, tasks.write(), ResponsesServer(lambda _: next(steps, "Done.")))
    looking, waiting = trajectory["steps"][3:5]
    viewed, refused = (answers(looking)[each["tool_call_id"]] for each in looking["tool_calls"])
    assert "image" in [part["type"] for part in viewed["content"]]
    assert refused["extra"] == {"is_error": True}
    assert looking["tool_calls"][1]["extra"] == {"raw_arguments": "[1]"}
    ((slow_id, early),) = answers(waiting).items()
    assert early["extra"] == {"still_running": True}
    (late,) = (step for step in trajectory["steps"] if step.get("extra", {}).get("call_id") == slow_id)
    assert "\nat last\n" in late["message"]


async def test_an_agent_that_runs_out_of_time_is_stopped_graded_and_recorded(tasks):
    task = tasks.write(agent="timeout_sec = 4", check="! pgrep -fx 'sleep 600'")
    result, trajectory = await attempt(tasks, task, ResponsesServer([bash(f"{SOLUTION}; sleep 600")]))
    assert (result.exception_info.exception_type, reward(result)) == ("AgentTimeoutError", 1)
    assert trajectory["extra"]["status"] == "stopped"
    assert result.agent_result.n_output_tokens > 0


async def test_a_spent_budget_is_graded_like_any_other_end(tasks):
    result, _ = await attempt(tasks, tasks.write(), ResponsesServer(lambda _: bash("true")), max_turns=2)
    assert (result.exception_info, reward(result)) == (None, 0)
    assert result.agent_result.metadata["status"] == "out_of_budget"


@pytest.mark.parametrize(("status", "kind"), [(401, "AgentAuthenticationError"), (400, "ApiError")])
async def test_a_providers_failure_is_not_counted_against_the_model(tasks, status, kind):
    result, _ = await attempt(tasks, tasks.write(), ResponsesServer(lambda _: HttpFault(status, "No.")))
    assert result.exception_info.exception_type == kind
    assert not result.exception_info.policy.has_valid_reward


async def test_openais_key_does_not_go_to_another_provider(tasks, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    async with ChatServer(["Let in."], key=KEY) as server:
        trial = await tasks.trial(
            tasks.write(), import_path=AGENT, model_name="deepseek/m", base_url=server.url
        )
        assert (await trial.run()).exception_info.exception_type == "AgentAuthenticationError"


async def test_another_environment_is_refused_at_setup(tmp_path):
    agent = FarhandAgent(tmp_path, "openai/test-model")
    with pytest.raises(UsageError, match=r"not in DockerEnvironment\. Add --env"):
        await agent.setup(DockerEnvironment.__new__(DockerEnvironment))
