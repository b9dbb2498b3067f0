"""Drives headless Chromium through its debugging pipe."""

import contextlib
import itertools
import json
import os
import signal
import subprocess

FLAGS = ("--headless", "--no-sandbox", "--disable-gpu", "--no-proxy-server", "--remote-debugging-pipe")
# Chromium reads its orders from descriptor 3, and answers on 4.
_WITH_PIPES = ("sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null', "sh")


class Tab:
    def __init__(self, process):
        self._process = process
        self._ids = itertools.count(1)
        self._session = {}
        self._events = []
        target = self._ask("Target.createTarget", url="about:blank")
        self._session = self._ask("Target.attachToTarget", **target, flatten=True)
        self._ask("Page.enable")
        self._ask("Page.setLifecycleEventsEnabled", enabled=True)
        self._ask("Log.enable")

    @property
    def complaints(self):
        """What the console would show, such as a refusal by a Content-Security-Policy."""
        return [
            each["params"]["entry"]["text"] for each in self._events if each["method"] == "Log.entryAdded"
        ]

    def load(self, url):
        self._events.clear()
        begun = self._ask("Page.navigate", url=url)
        assert "errorText" not in begun, begun
        loaded = {"name": "load", "loaderId": begun["loaderId"]}.items()
        while not any(loaded <= event["params"].items() for event in self._events):
            self._events.append(self._read())

    def evaluate(self, script):
        answer = self._ask("Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def _ask(self, method, **params):
        order = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(order).encode() + b"\0")
        self._process.stdin.flush()
        while "id" not in (message := self._read()):
            self._events.append(message)
        assert "result" in message, message
        return message["result"]

    def _read(self):
        text = bytearray()
        while (byte := self._process.stdout.read(1)) != b"\0":
            assert byte, "Chromium has ended."
            text += byte
        return json.loads(text)


@contextlib.contextmanager
def tab_in_network_of(pid, home):
    """A new browser's tab. The browser has the network namespace of a process, and reaches nothing else."""
    argv = [
        "nsenter",
        f"--net=/proc/{pid}/ns/net",
        *_WITH_PIPES,
        "chromium",
        *FLAGS,
        f"--user-data-dir={home}",
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "XDG_CONFIG_HOME": str(home)}
    with subprocess.Popen(argv, **pipes, env=env, start_new_session=True) as process:
        try:
            yield Tab(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
