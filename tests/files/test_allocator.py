"""After `expect_bulk`, the chunks of a transfer reuse memory instead of faulting new pages in."""

import subprocess
import sys

PROGRAM = """
import resource
from sandbox_agent.shared.allocator import expect_bulk

def page_faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(30):
        chunks = [b"x" * (1 << 20) for _ in range(6)]
        del chunks
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

print(page_faults(), expect_bulk() or page_faults())
"""


def test_chunks_reuse_their_memory():
    before, after = map(int, subprocess.check_output([sys.executable, "-c", PROGRAM]).split())
    assert after < before / 5
