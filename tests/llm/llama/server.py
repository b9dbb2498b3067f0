"""A real llama.cpp server with a real, small model. What it downloads is kept in the user's cache folder."""

import fcntl
import platform
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

from harness.home import cache_folder
from harness.images import conda

BUILD = "9222"
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
WINDOW = 1536


@contextmanager
def llama_server(log):
    """Yields the server's base URL."""
    program, weights = _prepare()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = {
        "--model": weights,
        "--chat-template-file": Path(__file__).with_name("chat.jinja"),
        "--port": port,
        "--ctx-size": WINDOW,
        "--parallel": 1,
        "--temp": 0,
        "--n-predict": 60,
        # Its threads spin while they wait for each other, which is ruinous when cores are shared.
        "--threads": 1,
    }
    command = [program, "--jinja", *(str(word) for option in options.items() for word in option)]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            while not _healthy(port):
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def _healthy(port):
    with suppress(httpx2.TransportError):
        return httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    return False


def _prepare():
    folder = cache_folder() / "llama"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock, ThreadPoolExecutor() as threads:
        fcntl.flock(lock, fcntl.LOCK_EX)
        program = threads.submit(_once, folder / f"llama.cpp-{BUILD}", _install)
        weights = threads.submit(_once, folder / f"{MODEL.partition('/')[2]}-q8", _fetch)
        return program.result() / "bin/llama-server", weights.result() / "model.gguf"


def _once(folder, fill):
    if not (folder / "ready").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        fill(folder)
        (folder / "ready").touch()
    return folder


def _install(folder):
    conda.install(
        [f"llama.cpp =={BUILD} cpu*"],
        folder,
        subdir=conda.host_subdir(),
        glibc=platform.libc_ver()[1] or "2.28",
        as_of=None,
        progress=lambda _: None,
    )


def _fetch(folder):
    # These come with the dependency group "llama", which the other tests are collected without.
    from huggingface_hub import snapshot_download

    from tests.llm.llama.weights import convert

    source = snapshot_download(MODEL, allow_patterns=["config.json", "tokenizer.json", "model.safetensors"])
    convert(Path(source), folder / "model.gguf")
