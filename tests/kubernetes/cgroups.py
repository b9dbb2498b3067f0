"""A branch of the machine's control groups for the test cluster, which sees it as the root."""

import subprocess
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")


def _is_unified():
    return (ROOT / "cgroup.controllers").exists()


def _hierarchies():
    """Under cgroup v1: each one's mount options, its mount point, and this process's place in it."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, place = line.split(":", 2)
        mount = ROOT / controllers.removeprefix("name=")
        if controllers and mount.exists():
            yield controllers, mount, place.lstrip("/")


def make(name):
    """Returns the new groups. A process joins them by writing to each one's `cgroup.procs`."""
    parents = [ROOT] if _is_unified() else [mount / place for _, mount, place in _hierarchies()]
    for parent in parents:
        (parent / name).mkdir()
        for setting in ("cpuset.cpus", "cpuset.mems"):
            if (parent / setting).exists():
                (parent / name / setting).write_text((parent / setting).read_text())
    return [parent / name for parent in parents]


def remove(groups):
    for group in groups:
        for folder in sorted(group.glob("**/"), reverse=True):
            folder.rmdir()


def remount():
    """In new cgroup and mount namespaces: show only the branch."""
    if _is_unified():
        subprocess.run(["umount", ROOT], check=True)
        subprocess.run(["mount", "-t", "cgroup2", "none", ROOT], check=True)
        # A group cannot both hold processes and hand its controllers down.
        (ROOT / "node").mkdir()
        (ROOT / "node/cgroup.procs").write_text("0")
        return
    hierarchies = list(_hierarchies())
    subprocess.run(["umount", "--recursive", ROOT], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "none", ROOT], check=True)
    for controllers, mount, _ in hierarchies:
        mount.mkdir()
        options = f"none,{controllers}" if controllers.startswith("name=") else controllers
        subprocess.run(["mount", "-t", "cgroup", "-o", options, "none", mount], check=True)
