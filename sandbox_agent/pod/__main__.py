"""The command line of the steps that run in a pod: `python -I -m sandbox_agent.pod STEP ARGUMENT...`."""

import sys

from sandbox_agent.shared.pod import EXIT_FAILED


def main(arguments: list[str]) -> int:
    """Run a step and return its exit code. Each step imports only what it needs."""
    match arguments:
        case ["describe", *options]:
            from sandbox_agent.pod.describe import describe

            return describe(options)
        case ["launch", wait_seconds, *options]:
            from sandbox_agent.pod.launch import launch

            return launch(float(wait_seconds), options)
        case ["seed", *options]:
            from sandbox_agent.pod.seed import seed

            return seed(options)
        case ["anchor", wait_seconds, *ids]:
            from sandbox_agent.pod.anchor import anchor

            return anchor(float(wait_seconds), ids)
        case ["listen"]:
            from sandbox_agent.pod.probe import listen

            return listen()
        case ["reach", address]:
            from sandbox_agent.pod.probe import reach

            return reach(address)
    steps = "describe | launch | seed | anchor | listen | reach"
    print(f"usage: python -m sandbox_agent.pod ({steps}) ...", file=sys.stderr)
    return 2


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except OSError as error:
        print(error, file=sys.stderr)
        sys.exit(EXIT_FAILED)
