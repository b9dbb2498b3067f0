import json
import subprocess
import sys

import pytest

SCRIPT = """
import asyncio, json, os, sys
from harness.sandbox import Sandbox

def held():
    return {"descriptors": len(os.listdir("/proc/self/fd")), "threads": len(os.listdir("/proc/self/task"))}

async def use(image, route):
    box = await Sandbox.create(image, route=route, lease=30)
    await box.write_file("large", bytes(2 << 20))
    return box

async def main(image, route, count):
    seen = []
    for _ in range(2):
        boxes = await asyncio.gather(*(use(image, route) for _ in range(int(count))))
        seen.append(held())
        await asyncio.gather(*(box.destroy() for box in boxes))
        seen.append(held())
    print(json.dumps(seen))

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.slow
def test_sandboxes_cost_few_descriptors_and_no_threads_and_give_them_back(busybox, route):
    count = 20  # Enough that the pools of threads and connections, which all share, are a small part.
    command = [sys.executable, "-Wdefault", "-c", SCRIPT, busybox, route, str(count)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stderr == ""
    _, once, busy, twice = json.loads(done.stdout)
    assert busy["descriptors"] - twice["descriptors"] <= {"direct": 4, "tunnel": 8}[route] * count
    assert busy["threads"] - twice["threads"] < count
    assert twice["descriptors"] - once["descriptors"] < count
