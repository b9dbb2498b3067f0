"""A TCP server that runs inside a sandbox. A connection's first byte says what it does.

Usage: python3 -c SOURCE HOST. It prints its port.
"""

import hashlib
import os
import socket
import struct
import sys
import threading

ZEROS = bytes(1 << 20)


def serve(connection):
    with connection:
        match connection.recv(1):
            case b"e":  # Echo.
                while data := connection.recv(1 << 16):
                    connection.sendall(data)
            case b"d":  # Digest all that comes, and answer only after its end.
                connection.sendall(hashlib.file_digest(connection.makefile("rb"), "sha256").digest())
            case b"h":  # End this side first, and then print what comes.
                connection.shutdown(socket.SHUT_WR)
                print(len(connection.makefile("rb").read()), flush=True)
            case b"r":  # Break off in the middle of an answer.
                connection.sendall(b"half")
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            case b"f":  # Flood, and print how much was taken before it stalled for a second.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
                connection.settimeout(1)
                sent = 0
                try:
                    while True:
                        sent += connection.send(ZEROS)
                except TimeoutError:
                    os.write(1, b"%d\n" % sent)
                    threading.Event().wait()


def main(host):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family, backlog=1024)
    print(listener.getsockname()[1], flush=True)
    while True:
        threading.Thread(target=serve, args=[listener.accept()[0]], daemon=True).start()


if __name__ == "__main__":
    main(sys.argv[1])
