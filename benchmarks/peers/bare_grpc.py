"""The floor under any operation: bytes echoed on an open gRPC stream, by another process."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import grpc

from benchmarks.run import PROJECT
from harness.bench.sampling import Probe, Stopwatch, expect
from harness.concurrency import in_thread


@asynccontextmanager
async def bare_ping(socket: Path) -> AsyncIterator[Probe]:
    pipe, address = asyncio.subprocess.PIPE, f"unix:{socket}"
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", __name__, address, cwd=PROJECT, stdin=pipe, stdout=pipe
    )
    try:
        assert process.stdout
        expect(await process.stdout.readline(), b"ready\n", "The echo server's greeting")
        async with grpc.aio.insecure_channel(address) as channel:
            call: grpc.aio.StreamStreamCall[bytes, bytes] = channel.stream_stream("/floor/Echo")()

            async def probe() -> float:
                with Stopwatch() as watch:
                    await call.write(b"ping")
                    answer = await call.read()
                expect(answer, b"ping", "An echo")
                return watch.seconds

            yield probe
    finally:
        await process.communicate(b"\n")


async def _serve(address: str) -> None:
    async def echo(_: object, context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
        while isinstance(message := await context.read(), bytes):
            await context.write(message)

    handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_stream_rpc_method_handler(echo)
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("floor", {"Echo": handler})])
    server.add_insecure_port(address)
    await server.start()
    print("ready", flush=True)
    await in_thread(sys.stdin.readline)
    await server.stop(None)


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1]))
