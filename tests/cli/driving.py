"""Runs the real command as a subprocess, through pipes or at a terminal."""

import fcntl
import json
import os
import pty
import re
import secrets
import select
import struct
import subprocess
import sys
import termios
from contextlib import ExitStack, closing
from pathlib import Path

import docker

PATIENCE = 120
_HIDDEN = ("FARHAND_", "ANTHROPIC_", "OPENAI_", "NO_COLOR", "COLUMNS", "LINES")
_KEPT = ("FARHAND_HOME", "FARHAND_CONDA_CHANNEL")


class Farhand:
    """The command, with one home and one current folder. Each sandbox that it starts gets `mark`."""

    def __init__(self, folder, program=None):
        self.folder = folder
        self.program = program or Path(sys.executable).with_name("farhand")
        self.mark = f"TEST_MARK={secrets.token_hex(6)}"
        self.env = {
            name: value for name, value in os.environ.items() if name in _KEPT or not name.startswith(_HIDDEN)
        }
        self.env |= {"FARHAND_ENV": self.mark, "TERM": "xterm-256color"}
        self.cleanup = ExitStack()

    def __call__(self, *words, stdin=b"", status=0, **env):
        process = self.start(*words, **env)
        out, err = process.communicate(stdin, timeout=PATIENCE)
        done = subprocess.CompletedProcess(words, process.returncode, out, err)
        done.out, done.err = (each.decode(errors="replace") for each in (out, err))
        assert "Traceback" not in done.err, done.err
        assert done.returncode == status, done.out + done.err
        return done

    def start(self, *words, **env):
        return self._spawn([self.program, *words], subprocess.PIPE, env)

    def at_terminal(self, *words, **env):
        ours, theirs = pty.openpty()
        self.cleanup.callback(os.close, ours)
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 30, 120, 0, 0))
        take_terminal = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
        process = self._spawn([sys.executable, "-c", take_terminal, self.program, *words], theirs, env)
        os.close(theirs)
        return Terminal(ours, process)

    def containers(self):
        """The ids of those that this command made, and that are still there."""
        with closing(docker.from_env()) as client:
            found = client.containers.list(all=True, ignore_removed=True)
        return [each.id for each in found if self.mark in (each.attrs["Config"]["Env"] or ())]

    def close(self):
        self.cleanup.close()
        with closing(docker.from_env()) as client:
            for container in self.containers():
                client.api.remove_container(container, force=True)

    def _spawn(self, argv, stream, env):
        process = subprocess.Popen(
            argv, stdin=stream, stdout=stream, stderr=stream, cwd=self.folder, env=self.env | env
        )
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.kill)
        return process


class Terminal:
    def __init__(self, descriptor, process):
        self.descriptor = descriptor
        self.process = process
        self.raw = b""

    @property
    def text(self):
        """All that was ever drawn, less its escape sequences."""
        return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", self.raw.decode(errors="replace"))

    def expect(self, pattern):
        while not re.search(pattern, self.text):
            assert self.read(), f"The command ended without showing {pattern!r}:\n{self.text}"

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def hang_up(self):
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), self.descriptor)

    def wait(self):
        while self.read():
            pass
        assert "Traceback" not in self.text, self.text
        return self.process.wait(PATIENCE)

    def read(self):
        assert select.select([self.descriptor], [], [], PATIENCE)[0], self.text
        try:
            chunk = os.read(self.descriptor, 65536)
        except OSError:  # How Linux says that the other side has closed.
            chunk = b""
        self.raw += chunk
        return bool(chunk)


def through(server):
    return "--model", server.model, "--base-url", server.url


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def next_event(process, kind):
    """Reads `--json` up to the next event of this type."""
    for line in process.stdout:
        if (event := json.loads(line))["type"] == kind:
            return event
    raise AssertionError(f"No {kind} came: {process.stderr.read().decode()}")
