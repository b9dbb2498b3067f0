"""Services for tests, and what Docker's own command line says is left of a group."""

from tests.sandbox.engine import docker


def web(text, port=80, **keys):
    """A service that answers HTTP with this text."""
    return {
        "command": [
            "sh",
            "-c",
            f"mkdir -p /tmp/w; echo {text} >/tmp/w/index.html; exec httpd -f -p {port} -h /tmp/w",
        ],
        "healthcheck": {
            "test": ["CMD", "nc", "127.0.0.1", str(port), "-e", "true"],
            "interval": "200ms",
            "retries": 300,
        },
        **keys,
    }


async def output(box, script):
    done = await box.run(script, timeout=60)
    assert done.exit_code == 0, done.stderr
    return done.stdout.decode().strip()


async def fetch(box, host):
    """What a service answers, or None if it cannot be reached."""
    done = await box.run(["timeout", "20", "wget", "-Y", "off", "-qO-", f"http://{host}/"])
    return None if done.exit_code else done.stdout.decode().strip()


def parts_of(group_id):
    label = f"--filter=label=farhand.group={group_id}"
    listings = (("ps", "-aq"), ("network", "ls", "-q"), ("volume", "ls", "-q"))
    return [name for listing in listings for name in docker(*listing, label).split()]
