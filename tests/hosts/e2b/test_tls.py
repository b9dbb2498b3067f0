import os
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import closing, suppress

import trustme

from tests.hosts.e2b.servers import Server

DOMAIN = "farhand.localhost"
CLIENT = """
import sys
from e2b import Sandbox

with Sandbox.create(proxy=sys.argv[1]) as box:
    box.files.write("file", "over TLS")
    print(box.commands.run("cat file").stdout, box.envd_api_url == f"https://{box.get_host(49983)}")
"""


class Tunnel(socketserver.StreamRequestHandler):
    """Stands in for wildcard DNS: a proxy that leads every name to the server."""

    def handle(self):
        while self.rfile.readline().strip():
            pass
        with socket.create_connection(("127.0.0.1", self.server.target)) as server:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=copy, args=(server, self.connection), daemon=True).start()
            copy(self.connection, server)


def copy(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)


def test_the_sdk_needs_only_a_domain_and_a_key(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert(f"*.{DOMAIN}").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    options = ["--domain", DOMAIN, "--tls-cert", tmp_path / "both.pem", "--warm", "0"]
    with (
        closing(Server(tmp_path / "state", *options)) as server,
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy,
    ):
        assert server.env.keys() == {"E2B_DOMAIN", "E2B_API_KEY"}
        proxy.target = server.port
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("E2B_")}
        env |= server.env | {"SSL_CERT_FILE": str(tmp_path / "ca.pem")}
        command = [sys.executable, "-c", CLIENT, f"http://127.0.0.1:{proxy.server_address[1]}"]
        try:
            assert subprocess.check_output(command, env=env, text=True) == "over TLS True\n"
        finally:
            proxy.shutdown()
