"""An image with `VOLUME`s in awkward places, and a check that a snapshot keeps what they hold."""

from harness.sandbox import Mount, Sandbox, remove_snapshot, snapshot_sandbox
from tests import foreign_images

VOLUMES = ("/home/dev/work/", "/home/dev/work/inner", "/var/run/app", "/empty")
LONG = "n" * 120
CHANGES = f"""
    set -e; cd /home/dev/work
    rm deleted; rm -r replaced; ln -s /etc/passwd replaced; echo edited >edited
    echo new >{LONG}; ln {LONG} hard; ln -s {LONG} soft; mkdir hollow; printf x >"$(printf 'bad\\377name')"
    chown 12:34 edited; chmod 4751 edited; chown 56:78 . hollow ..; chmod 750 . ..
    echo inner >inner/file; echo linked >/var/run/app/file; echo root >/note
    # Whole seconds, since Podman's archives round a time to the nearest one.
    touch -h -t 202001020304 edited hard soft replaced bad* inner/file /var/run/app/file /note
"""
LISTING = """
    find /home /run /var /empty /note -path '*/mounted*' -prune -o -name .containerenv -o -print | sort |
    while read -r path; do
        stat -c '%N %F %a %u:%g' "$path"; [ -f "$path" ] && stat -c '%h %Y' "$path" && cat "$path"
    done; true
"""


def _files(tree, architecture):
    for folder in ("home/dev/work/replaced", "run/app", "var"):
        (tree / folder).mkdir(parents=True)
    (tree / "var/run").symlink_to("../run")
    for name in ("deleted", "edited", "untouched", "replaced/child"):
        (tree / "home/dev/work" / name).write_text("from the image\n")


def image():
    steps = [foreign_images._busybox, _files]
    volumes = {path: {} for path in VOLUMES}
    return foreign_images._image("volumes", steps, Volumes=volumes, WorkingDir="/home/dev/work")


async def listing(box, owners):
    done = await box.run(LISTING if owners else LISTING.replace(" %u:%g", ""))
    assert done.stderr == b""
    return done.stdout.decode(errors="replace").splitlines()


async def check_snapshot_keeps_volumes(folder, *, stopped=False, owners=True, **options):
    """`folder` is mounted inside a volume, and must stay out of the snapshot."""
    (folder / "private").write_text("of the host")
    mounts = [Mount(folder, "/home/dev/work/mounted", read_only=True)]
    box = await Sandbox.create(image(), mounts=mounts, keep=True, **options)
    try:
        done = await box.run(CHANGES)
        assert (done.exit_code, done.stderr) == (0, b"")
        before = await listing(box, owners)
        if stopped:
            await box.stop()
        snapshot = await snapshot_sandbox(box.ticket)
        if not stopped:
            assert await listing(box, owners) == before
    finally:
        await box.destroy()
    try:
        async with Sandbox.open(snapshot, **options) as fork:
            after = await listing(fork, owners)
            assert after == before, sorted(set(after) ^ set(before))
            assert (await fork.run("cat mounted/private || cat deleted")).stdout == b""
    finally:
        assert await remove_snapshot(snapshot, engine_options=options.get("engine_options"))
