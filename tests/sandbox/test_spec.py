import subprocess
import sys

import pydantic
import pytest

from harness.errors import UsageError
from harness.sandbox import Mount, Sandbox, SandboxSpec
from harness.sandbox.ticket import Ticket


def test_a_spec_survives_json():
    spec = SandboxSpec.of(
        "python:3.13",
        memory="1.5g",
        env={"A": "é"},
        mounts=[Mount("src", "/workspace/", read_only=True)],
        allow_hosts=["*.example.test"],
        engine_options={"host_config": {"ShmSize": 1}},
    )
    assert SandboxSpec.model_validate_json(spec.model_dump_json()) == spec
    assert spec.mounts[0].source.startswith("/")
    assert spec.mounts[0].target == "/workspace"


def test_options_are_laid_over_a_spec_which_does_not_change():
    spec = SandboxSpec.of("a", cpus=2)
    assert SandboxSpec.of(spec, lease=5) == SandboxSpec(image="a", cpus=2, lease=5)
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        spec.lease = 5


@pytest.mark.parametrize(
    "size", ["512m", "512M", "512Mi", "512 MiB", "0.5g", "512mb", "536870912", 512 << 20]
)
def test_memory_is_read_as_people_write_it(size):
    assert SandboxSpec.of(memory=size).memory == 512 << 20


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"memory": "lots"}, "memory: 'lots' is not a size"),
        ({"memory": 512}, "512 bytes is too little"),
        ({"cpus": 0}, "cpus"),
        ({"lease": float("nan")}, "lease"),
        ({"workdir": "src"}, "absolute"),
        ({"env": {"A=B": "1"}}, "env"),
        ({"env": {"A": "a\0b"}}, "NUL"),
        ({"network": "host"}, "'none' or 'open'"),
        ({"network": "open", "allow_hosts": ["a.test"]}, "one or the other"),
        ({"allow_hosts": "a.test"}, "allow_hosts"),
        ({"allow_hosts": ["two words"]}, "two words"),
        ({"netwrok": "open"}, "netwrok"),
        ({"engine": "dokcer"}, "no engine named 'dokcer'"),
        ({"engine": "nowhere:Engine"}, "cannot be loaded"),
        ({"engine_options": {"hots": "x"}}, "no option 'hots'. Choose from: host, context"),
        ({"engine_options": {"context": "no-such-context"}}, "no context named"),
    ],
)
async def test_a_bad_option_is_named(options, words):
    with pytest.raises(UsageError, match=words):
        await Sandbox.create(**options)


def test_no_variable_shows_in_a_ticket_a_repr_or_an_error():
    ticket = Ticket.issue(SandboxSpec.of(env={"KEY": "sk-secret"}, cpus=1))
    assert Ticket.decode(ticket.encode() + "\n").spec == SandboxSpec(cpus=1)
    assert "sk-secret" not in repr(ticket)
    assert ticket.token not in repr(ticket)
    with pytest.raises(UsageError) as raised:
        SandboxSpec.of(env={"KEY": "sk-secret\0"})
    assert "sk-secret" not in str(raised.value)


async def test_an_id_or_half_a_ticket_does_not_attach():
    ticket = Ticket.issue(SandboxSpec())
    with pytest.raises(UsageError, match=r"not box\.id"):
        await Sandbox.attach(ticket.id)
    with pytest.raises(UsageError, match="cut short"):
        await Sandbox.attach(ticket.encode()[:90])


def test_the_import_is_light_and_quiet():
    script = """
import signal, sys, threading
before = [signal.getsignal(number) for number in signal.valid_signals()]
from harness.sandbox import Sandbox
assert before == [signal.getsignal(number) for number in signal.valid_signals()]
assert threading.active_count() == 1
heavy = {"openai", "anthropic", "typer", "rich", "rattler", "PIL", "docker"}
print(*heavy & set(sys.modules), end="")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
