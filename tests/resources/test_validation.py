"""What a sandbox says of a resource is untrusted."""

import pytest

from harness.proxy.validation import validate_update
from sandbox_agent.wire import sandbox_pb2 as wire

READ = wire.Operation(use_process=wire.UseProcess(stdout_offset=10))


def problem(**fields):
    resource = wire.Resource(**{"ref": {"name": "a"}, **fields})
    return validate_update(READ, wire.Update(result=wire.Result(resource=resource)))


def output(**fields):
    return wire.Output(**{"stream": wire.STREAM_STDOUT, "offset": 10, "data": b"x", **fields})


@pytest.mark.parametrize(
    "fields",
    [
        {"output": [output(offset=9)]},
        {"output": [output(stream=wire.STREAM_STDERR)]},
        {"output": [output(data=b"")]},
        {"output": [output(data=bytes((1 << 20) + 1))]},
        {"output": [output(), output()]},
        {"terminal": {"columns": 80, "rows": 1 << 30}},
        {"kind": wire.RESOURCE_KIND_TERMINAL},
        {"screen": {"text": "x" * 32_001}},
        {"end": {"exit_code": 256}},
        {"ref": {"name": "\x1b[2J"}},
    ],
)
def test_an_impossible_answer_is_void(fields):
    assert problem(output=[output()]) is None
    assert problem(**fields)
