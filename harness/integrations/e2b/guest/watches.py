"""Watches on directories, which a client either streams or polls."""

import asyncio
import posixpath
import re
import secrets
from contextlib import suppress
from typing import Any

from connectrpc.server import Endpoint

from harness.errors import HarnessError
from harness.integrations.e2b.background import Background
from harness.integrations.e2b.errors import ApiError
from harness.integrations.e2b.guest import messages, rpc
from harness.integrations.e2b.guest.call import GuestCall
from harness.integrations.e2b.guest.filesystem import SERVICE, entry_at
from harness.integrations.e2b.guest.rpc import Json, Stream
from harness.sandbox import FileEvent, FileWatch

_MAX_UNREAD = 10_000
_MAX_WATCHERS = 64
_STAGED = re.compile(r"(^|/)\.farhand-[0-9a-f]{16}$")
"""`write_file` fills a file of such a name, and renames it into place."""
_TYPES = {"created": "CREATE", "modified": "WRITE", "removed": "REMOVE", "attributes": "CHMOD"}


def translate(event: FileEvent) -> list[tuple[str, str]]:
    """The types and paths of the events that E2B has for one of Farhand's."""
    if _STAGED.search(event.path):
        return []
    if event.old_path is None:
        return [(_TYPES[event.kind], event.path)]
    if _STAGED.search(event.old_path):
        return [(kind, event.path) for kind in ("CREATE", "CHMOD", "WRITE")]
    return [("RENAME", event.old_path), ("CREATE", event.path)]


class WatchBuffer:
    """Collects a watch's events until a client takes them."""

    def __init__(self, watch: FileWatch, root: str, with_entries: bool) -> None:
        self.watch = watch
        self.has_news = asyncio.Event()
        self._root = root
        self._with_entries = with_entries
        self._unread: list[tuple[str, str]] = []
        self._failure: Exception | None = None

    async def collect(self) -> None:
        """Read the watch until it ends, or has lost events."""
        try:
            async for event in self.watch:
                if event.kind == "overflow" or len(self._unread) >= _MAX_UNREAD:
                    raise ApiError(429, "Changes came faster than they were read. Watch the directory again")
                self._unread += translate(event)
                self.has_news.set()
            raise ApiError(404, "The watch has ended: its directory was removed or moved")
        except (HarnessError, OSError) as error:
            self._failure = error
            self.has_news.set()
        finally:
            with suppress(HarnessError):
                await self.watch.aclose()

    async def take(self, call: GuestCall) -> list[Json]:
        """Return the events since the last call. Once there are none left, raise what ended the watch."""
        unread, self._unread = self._unread, []
        if not self._failure:
            self.has_news.clear()
        elif not unread:
            raise self._failure
        events = []
        for kind, path in unread:
            event: Json = {"name": posixpath.relpath(path, self._root), "type": f"EVENT_TYPE_{kind}"}
            if self._with_entries and kind not in ("REMOVE", "RENAME"):
                with suppress(OSError):
                    event["entry"] = await entry_at(call, path)
            events.append(event)
        return events


class WatchService:
    """The handlers of `filesystem.Filesystem` that watch."""

    def __init__(self, background: Background) -> None:
        self._background = background

    def endpoints(self) -> dict[str, Endpoint[Any, Json]]:
        """The handlers by path."""
        return {
            f"{SERVICE}/WatchDir": rpc.server_stream(messages.WatchRequest, self._stream),
            f"{SERVICE}/CreateWatcher": rpc.unary(messages.WatchRequest, self._create),
            f"{SERVICE}/GetWatcherEvents": rpc.unary(messages.WatcherRequest, _poll),
            f"{SERVICE}/RemoveWatcher": rpc.unary(messages.WatcherRequest, _remove),
        }

    async def _open(self, call: GuestCall, request: messages.WatchRequest) -> WatchBuffer:
        root = await call.path(request.path)
        if (await call.box.stat(root, follow_links=True, user=call.user)).type != "folder":
            raise ApiError(400, f"{root} is not a directory")
        watch = await call.box.watch(root, recursive=request.recursive, user=call.user)
        watcher = WatchBuffer(watch, root, request.include_entry)
        self._background.spawn(watcher.collect())
        return watcher

    async def _stream(self, call: GuestCall, request: messages.WatchRequest) -> Stream:
        watcher = await self._open(call, request)
        try:
            yield {"start": {}}
            while True:
                try:
                    await asyncio.wait_for(watcher.has_news.wait(), rpc.KEEPALIVE_SECONDS)
                except TimeoutError:
                    yield {"keepalive": {}}
                for event in await watcher.take(call):
                    yield {"filesystem": event}
        finally:
            await watcher.watch.aclose()

    async def _create(self, call: GuestCall, request: messages.WatchRequest) -> Json:
        if len(call.hosted.watchers) >= _MAX_WATCHERS:
            raise ApiError(429, f"A sandbox has at most {_MAX_WATCHERS} watches. Stop one")
        call.hosted.watchers[watcher_id := secrets.token_hex(8)] = await self._open(call, request)
        return {"watcherId": watcher_id}


def _find(call: GuestCall, request: messages.WatcherRequest) -> WatchBuffer:
    if not (watcher := call.hosted.watchers.get(request.watcher_id)):
        raise ApiError(404, "There is no such watch. A pause, or a restart of the server, ends all watches")
    return watcher


async def _poll(call: GuestCall, request: messages.WatcherRequest) -> Json:
    watcher = _find(call, request)
    await call.box.stat("/")  # A round trip, so that the events of a call that has just returned are here.
    return {"events": await watcher.take(call)}


async def _remove(call: GuestCall, request: messages.WatcherRequest) -> Json:
    watcher = _find(call, request)
    del call.hosted.watchers[request.watcher_id]
    await watcher.watch.aclose()
    return {}
