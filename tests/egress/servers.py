"""A web server on loopback: files, git's smart protocol, and a few paths that show what arrived."""

import contextlib
import gzip
import http.server
import json
import subprocess
import threading
from functools import partial


class _Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.path.endswith("/info/refs?service=git-upload-pack"):
            self._git("advertisement", b"001e# service=git-upload-pack\n0000", "--advertise-refs")
        elif self.path.startswith("/headers"):
            self._reply(json.dumps({"path": self.path, **self.headers}).encode())
        elif self.path == "/unfinished":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nhalf")
            self.close_connection = True
        elif self.path == "/endless":
            self.close_connection = True
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            with contextlib.suppress(OSError):
                while True:
                    self.wfile.write(b"more\n" * 1000)
            self.server.abandoned.set()
        else:
            super().do_GET()

    def do_POST(self):
        if self.path.endswith("/git-upload-pack"):
            self._git("result", b"")
        else:
            self._reply(self._body())

    def log_message(self, *_):
        pass

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            return gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def _git(self, kind, prefix, *options):
        command = ["git", "upload-pack", "--stateless-rpc", *options, f"{self.directory}/project"]
        output = subprocess.check_output(command, input=self._body())
        self._reply(prefix + output, f"application/x-git-upload-pack-{kind}")

    def _reply(self, body, media_type="application/octet-stream"):
        self.send_response(200)
        self.send_header("Content-Type", media_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def web_server(folder, tls=None):
    with _Server(("127.0.0.1", 0), partial(_Handler, directory=str(folder))) as server:
        server.abandoned = threading.Event()
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()
