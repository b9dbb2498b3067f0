"""Runs inside a sandbox: a page on port 8000, and a WebSocket that returns each message reversed."""

import base64
import hashlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PAGE = b"""<!doctype html><title>In the sandbox</title><link rel="icon" href="data:,">
<script>
const socket = new WebSocket(`ws://${location.host}/`);
const opened = new Promise((resolve, reject) => { socket.onopen = resolve; socket.onerror = reject; });
async function ask(text) {
  await opened;
  socket.send(text);
  return new Promise(resolve => socket.onmessage = event => resolve(event.data));
}
</script>"""
_ACCEPT_SUFFIX = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # From RFC 6455.


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if key := self.headers["Sec-WebSocket-Key"]:
            accept = base64.b64encode(hashlib.sha1((key + _ACCEPT_SUFFIX).encode()).digest()).decode()
            self.begin(101, {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Accept": accept})
            self.reverse_messages()
        else:
            self.begin(200, {"Content-Type": "text/html", "Content-Length": len(PAGE)})
            self.wfile.write(PAGE)

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def reverse_messages(self):
        """Takes only whole text messages of under 126 bytes."""
        while (head := self.rfile.read(6))[:1] == b"\x81":
            masked = self.rfile.read(head[1] & 0x7F)
            text = bytes(byte ^ head[2 + index % 4] for index, byte in enumerate(masked))
            self.wfile.write(bytes([0x81, len(text)]) + text[::-1])
        self.close_connection = True


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
