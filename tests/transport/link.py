"""The proxy's real ledger, joined to the agent's real control stream by connections that misbehave."""

import asyncio
from collections import deque

from harness.proxy.pending import PendingOperations
from sandbox_agent.server.control import ControlStream
from sandbox_agent.wire import sandbox_pb2 as wire


class Link:
    """`link.ledger` is an operation manager, less feed and fetch, whose agent is a LocalManager.

    Each message is delayed. With the chance `drop` it is lost, and its connection with it, as on a real
    stream; what was already under way still arrives, perhaps after the next connection has begun. With the
    chance `repeat` it arrives a second time, later. All chance comes from `random`.
    """

    def __init__(self, manager, random, *, drop=0.0, repeat=0.0, delay=0.01):
        self.manager = manager
        self.random, self.drop, self.repeat, self.delay = random, drop, repeat, delay
        self.ledger = PendingOperations(lambda: self._connection and self._connection.down.wake())
        self.requests = []
        self.leases = []
        self.cuts = 0
        self._connection = None
        self._redial = None
        self._dial()

    def cut(self):
        """Drop the connection. Another is made a little later."""
        if self._connection:
            self.cuts += 1
            self._connection.close()
            self._connection = None
            self.ledger.disconnected()
            self._redial = asyncio.get_running_loop().call_later(self.pause() * 5, self._dial)

    def restart(self, manager):
        """The sandbox has booted again. Ending the old manager's work is up to the caller."""
        self.manager = manager
        self.cut()

    def close(self):
        """The host is gone without a word, as in a crash. The agent goes on."""
        self.cut()
        self._redial.cancel()

    def pause(self):
        return self.random.uniform(0, self.delay)

    def _dial(self):
        self._connection = _Connection(self)
        self._connection.greet()


class _Connection:
    def __init__(self, link):
        self._link = link
        self._stream = ControlStream(
            link.manager, wire.Environment(), link.leases.append, lambda: self.up.wake()
        )
        self.down = _Direction(link, self._take_request, self._stream.receive)
        self.up = _Direction(link, self._stream.take, link.ledger.receive)

    def greet(self):
        self._link.ledger.connected(self._stream.greet(self._link.ledger.hello()).welcome)

    def close(self):
        self.down.is_open = self.up.is_open = False
        self.down.after_the_rest(self._stream.close)

    def _take_request(self):
        if request := self._link.ledger.take():
            self._link.requests.append(request)
        return request


class _Direction:
    def __init__(self, link, take, receive):
        self._link, self._take, self._receive = link, take, receive
        self._loop = asyncio.get_running_loop()
        self._under_way = deque()
        self._is_woken = False
        self.is_open = True

    def wake(self):
        if not self._is_woken:
            self._is_woken = True
            self._loop.call_later(self._link.pause(), self._send)

    def after_the_rest(self, action):
        self._under_way.append(action)
        self._loop.call_later(self._link.pause() * 3, lambda: self._under_way.popleft()())

    def _send(self):
        self._is_woken = False
        if self.is_open and (message := self._take()):
            if self._link.random.random() < self._link.drop:
                self._link.cut()
                return
            data = message.SerializeToString()

            def carry():
                if self.is_open:
                    self.after_the_rest(lambda: self._receive(type(message).FromString(data)))

            carry()
            if self._link.random.random() < self._link.repeat:
                self._loop.call_later(self._link.pause() * 10, carry)
