"""Looks at a sandbox from inside."""

import asyncio
import secrets

SETSID = "python -S -c 'import os, sys; os.setsid(); os.execvp(sys.argv[1], sys.argv[1:])'"


def nap():
    """A long sleep that can be told from every other in a shared sandbox."""
    return f"sleep 600.{secrets.randbelow(10**9):09}"


async def output(box, command, **options):
    done = await box.run(command, **{"timeout": 60, **options})
    assert (done.exit_code, done.timed_out) == (0, False), done
    return done.stdout.decode().strip()


async def count(box, command_line):
    return int((await box.run(["pgrep", "-cfx", command_line])).stdout)


async def until(box, condition):
    async with asyncio.timeout(30):
        while (await box.run(condition)).exit_code:
            await asyncio.sleep(0.01)


async def agent_usage(box):
    """The agent's resident memory and the most that it has been, in MiB, and its open descriptors."""
    status = await output(box, "cat /proc/1/status")
    return (*memory_in(status), int(await output(box, "ls /proc/1/fd | wc -l")))


def memory_in(status):
    fields = dict(line.split(":", 1) for line in status.splitlines())
    return tuple(int(fields[name].split()[0]) / 1024 for name in ("VmRSS", "VmHWM"))


async def in_parallel(times, width, action):
    numbers = iter(range(times))

    async def work():
        for number in numbers:
            await action(number)

    await asyncio.gather(*(work() for _ in range(width)))
