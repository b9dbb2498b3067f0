"""A command in a pod, beside kubectl exec. It starts the tests' cluster, which needs root."""

from contextlib import ExitStack

from benchmarks.programs import bash_behind
from benchmarks.rows import Better, Row
from benchmarks.run import Run
from harness.bench.probes import PAUSE, command, in_sandbox, ping
from harness.bench.sampling import repeated
from harness.concurrency import in_thread
from tests.kubernetes.cluster import running_cluster


async def measure(run: Run) -> None:
    with ExitStack() as stack:
        cluster = await in_thread(stack.enter_context, running_cluster())
        namespace = cluster.namespace("bench")
        stack.callback(namespace.kubectl, "delete", "namespace", namespace.name, "--wait=false")
        async with namespace.open() as box:
            sides = {
                "Farhand": repeated(command(in_sandbox(box)), run.pick(25, 3), PAUSE),
                "kubectl exec": repeated(
                    command(bash_behind(*namespace.exec_argv(box))), run.pick(3, 1), PAUSE
                ),
                "ping": repeated(ping(box), run.pick(25, 3), PAUSE),
            }
            got = await run.compare(sides, 8, of="Bash on Kubernetes, 10 ms pauses")
    run.report(Row("Bash on Kubernetes", got["Farhand"], got["kubectl exec"], Better(20), headline=True))
