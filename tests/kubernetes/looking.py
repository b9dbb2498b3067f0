"""Looks at the cluster as its administrator."""

import asyncio
import json


async def until(condition):
    async with asyncio.timeout(90):
        while not (found := await asyncio.to_thread(condition)):
            await asyncio.sleep(0.3)
    return found


def pod_of(namespace, box):
    return json.loads(namespace.kubectl("get", "pod", f"farhand-{box.id}", "--output=json"))


def staying(namespace, labels=None):
    """The pods that nobody has deleted, or the sandboxes among them that have these labels."""
    return [
        pod
        for pod in namespace.pods()
        if "deletionTimestamp" not in (metadata := pod["metadata"])
        and (labels or {}).items()
        <= json.loads(metadata.get("annotations", {}).get("farhand.labels", "{}")).items()
    ]
