import socket
from ipaddress import ip_address, ip_network

import httpx
import pytest
from e2b import ALL_TRAFFIC, Sandbox

from harness.integrations.e2b import network
from harness.integrations.e2b.records import NetworkRules
from tests.hosts.e2b.servers import fetch_status, listener

ECHO = """
from http.server import *

class Echo(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.send_response(201)
        self.end_headers()
        self.wfile.write(f"{self.path} {self.headers['e2b-traffic-access-token']} ".encode() + body)

    def do_GET(self):
        self.wfile.write(b"HTTP/1.1 101 OK\\r\\nupgrade: websocket\\r\\nconnection: upgrade\\r\\n\\r\\n")
        self.wfile.write(self.rfile.read(4).upper())

server = ThreadingHTTPServer(("127.0.0.1", 8123), Echo)
print("ready", flush=True)
server.serve_forever()
"""


def serve_echo(box):
    box.files.write("echo.py", ECHO)
    next(iter(box.commands.run("python3 echo.py", background=True)))
    return {"host": box.get_host(8123)}


def upgrade(server, headers, target="/"):
    headers = headers | {"connection": "upgrade", "upgrade": "websocket"}
    head = f"GET {target} HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    with (
        socket.create_connection(("127.0.0.1", server.port)) as connection,
        connection.makefile("rb") as reply,
    ):
        connection.sendall(f"{head}\r\n".encode())
        status = int(reply.readline().split()[1])
        while reply.readline().strip():
            pass
        if status == 101:
            connection.sendall(b"ping")
        return status, reply.read()


def test_a_port_needs_its_token_which_the_sandbox_never_sees(server, sandbox):
    host = serve_echo(sandbox)
    assert httpx.post(server.url, headers=host, content=b"x").status_code == 403
    assert upgrade(server, host)[0] == 403
    host["e2b-traffic-access-token"] = sandbox.traffic_access_token
    reply = httpx.post(f"{server.url}/a%20b?c=d", headers=host, content=b"x" * 2_000_000)
    assert (reply.status_code, reply.text) == (201, "/a%20b?c=d None " + "x" * 2_000_000)
    assert upgrade(server, host) == (101, b"PING")
    assert upgrade(server, host, "http://127.0.0.1:8123/")[0] == 400
    assert httpx.get(server.url, headers=host | {"host": sandbox.get_host(8124)}).status_code == 502


def test_an_owner_opens_ports_and_narrows_but_cannot_widen_the_way_out(server, mirror):
    with Sandbox.create(network={"allow_public_traffic": True}) as box, listener() as private:
        assert httpx.post(server.url, headers=serve_echo(box), content=b"x").status_code == 201

        def status(port):
            return box.commands.run(fetch_status(port)).stdout

        assert box.commands.run("ls /sys/class/net").stdout.split() == ["lo"]
        assert status(mirror.server_port) == "200"
        box.update_network({"deny_out": [ALL_TRAFFIC]})
        assert status(mirror.server_port) == "403"
        box.update_network({"deny_out": [ALL_TRAFFIC], "allow_out": ["127.0.0.0/8"]})
        assert status(mirror.server_port) == "200"
        # Any other port of the loopback is the sandbox's own, where nothing listens.
        assert (status(private.server_port), status(server.port), private.hits) == ("502", "502", 0)


def test_a_private_address_is_refused_even_if_the_owner_allows_it(sandbox, engine):
    host = str(ip_network(engine.api.inspect_network("bridge")["IPAM"]["Config"][0]["Subnet"])[1])
    with listener(host) as private:  # This machine's own address on Docker's bridge.
        sandbox.update_network({"allow_out": [host, ALL_TRAFFIC]})
        assert (sandbox.commands.run(fetch_status(private.server_port, host)).stdout, private.hits) == (
            "403",
            0,
        )


def test_a_name_cannot_lead_to_the_server_by_its_address_in_ipv6():
    policy = network.NetworkPolicy([], {ip_address("11.0.0.2")})
    policy.apply(NetworkRules())
    assert not policy.may_lead_to("name.invalid", ip_address("::ffff:11.0.0.2"), 80)


@pytest.mark.parametrize(
    ("rules", "address", "is_allowed"),
    [
        ({}, "11.0.0.1", True),
        ({}, "11.0.0.2", False),
        ({}, "11.0.0.3", False),
        ({"allow": ("0.0.0.0/0", "*", "name.invalid")}, "10.0.0.1", False),
        ({"allow": ("169.254.0.0/16",)}, "169.254.1.1", False),
        ({"allow": ("::/0",)}, "fd00::1", False),
        ({"internet": False}, "11.0.0.1", False),
        ({"deny": ("11.0.0.0/8",)}, "11.0.0.1", False),
        ({"deny": ("0.0.0.0/0",)}, "2a00::1", False),
        ({"deny": ("0.0.0.0/0",), "allow": ("11.0.0.1",)}, "11.0.0.1", True),
    ],
)
def test_the_policy_alone_judges_an_address_the_same_by_any_name(monkeypatch, rules, address, is_allowed):
    monkeypatch.setattr(network, "_is_this_machine", lambda found: str(found) == "11.0.0.3")
    policy = network.NetworkPolicy([], {ip_address("11.0.0.2")})
    policy.apply(NetworkRules(**rules))
    assert policy.allows(ip_address(address), 80) == is_allowed
    assert policy.may_lead_to("name.invalid", ip_address(address), 80) == is_allowed
