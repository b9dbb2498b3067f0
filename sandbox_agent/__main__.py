"""`python -I -m sandbox_agent serve ...` runs the agent; `... relay SOCKET` joins stdio to it."""

import sys


def main(arguments: list[str]) -> int:
    match arguments:
        case ["relay", address]:
            from sandbox_agent.server.relay import relay

            return relay(address)
        case ["serve", *options]:
            from sandbox_agent.server.serve import serve

            return serve(options)
    print("usage: python -m sandbox_agent (serve OPTION... | relay SOCKET)", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
