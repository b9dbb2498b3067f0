"""Keeps a server busy while killing it, and checks that nothing is lost, leaked or run twice.

.cache/hosts/e2b/bin/python -m tests.hosts.e2b.soak --sandboxes 500 --clients 50 --seconds 600 --kills 5
"""

import argparse
import itertools
import random
import re
import signal
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from e2b import Sandbox

from tests.hosts.e2b.servers import Server


def keep_busy(number, boxes, over):
    """Run commands that each leave a mark, and return the marks of those that were seen to finish."""
    choices, finished = random.Random(number), []
    for count in itertools.count():
        if over.is_set():
            return finished
        mark = f"{number}-{count}"
        try:
            output = choices.choice(boxes).commands.run(f"echo {mark} | tee -a marks").stdout
        except Exception:  # The server is down. The command may have run, and is not sent again.
            over.wait(0.2)
            continue
        assert output == f"{mark}\n"
        finished.append(mark)
    return finished


def resident_mib(server):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) >> 10


def soak(server, options):
    with ThreadPoolExecutor(8) as pool:
        starts = [
            pool.submit(Sandbox.create, timeout=86400, **server.client()) for _ in range(options.sandboxes)
        ]
    boxes, over = [start.result() for start in starts], threading.Event()
    with ThreadPoolExecutor(options.clients) as pool:
        clients = [pool.submit(keep_busy, number, boxes, over) for number in range(options.clients)]
        try:
            for life in range(options.kills + 1):
                if life:
                    server.stop(signal.SIGKILL)
                    server.start()
                sizes = []
                for _ in range(5):
                    time.sleep(options.seconds / (options.kills + 1) / 5)
                    sizes.append(resident_mib(server))
                print(f"Server {life + 1}, MiB over its life:", *sizes, flush=True)
        finally:
            over.set()
    finished = {mark for client in clients for mark in client.result()}
    marks = Counter(
        mark for box in boxes for mark in box.commands.run("touch marks; cat marks").stdout.split()
    )
    server.stop()
    assert finished, "no command finished"
    assert finished <= marks.keys(), "a finished command left no mark"
    assert set(marks.values()) == {1}, "a command ran twice"
    assert server.containers() == {box.sandbox_id for box in boxes}, "a sandbox was lost or leaked"
    print(
        f"{len(finished)} commands finished, {len(marks) - len(finished)} were cut off, and none ran twice."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"sandboxes": 4, "clients": 4, "seconds": 20, "kills": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as folder, closing(Server(Path(folder))) as running:
        soak(running, parser.parse_args())
