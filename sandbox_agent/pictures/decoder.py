"""The child process that decodes pictures, so that a crash or a large allocation cannot harm the agent.

It reads ViewImage messages from stdin and answers each with a Result, both after a four-byte length.
"""

import os
import sys
import warnings

from sandbox_agent.pictures.convert import convert, load_formats
from sandbox_agent.shared.failure import failure, failure_from
from sandbox_agent.shared.files import ContentError
from sandbox_agent.shared.files.reading import open_regular
from sandbox_agent.wire import sandbox_pb2 as wire

MAX_FILE_BYTES = 1 << 30


def answer(request: wire.ViewImage) -> wire.Result:
    """Return the picture that a request names, or the failure that says why not."""
    try:
        with open_regular(request.path) as file:
            if (size := os.fstat(file.fileno()).st_size) > MAX_FILE_BYTES:
                raise ContentError(f"{size:,} bytes long, over the limit of 1 GiB for a picture")
            return wire.Result(picture=convert(file, request.max_side, request.max_bytes))
    except ContentError as error:
        return failure(wire.FAILURE_KIND_BAD_CONTENT, f"{request.path} is {error}.")
    except OSError as error:
        return failure_from(error)


def main() -> None:
    """Answer requests until stdin ends."""
    warnings.simplefilter("ignore")
    load_formats()
    # C libraries print warnings, which would corrupt the answers or fill a pipe that nobody reads.
    with open(os.dup(1), "wb") as answers, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
        while length := sys.stdin.buffer.read(4):
            request = wire.ViewImage.FromString(sys.stdin.buffer.read(int.from_bytes(length)))
            result = answer(request).SerializeToString()
            answers.write(len(result).to_bytes(4) + result)
            answers.flush()


if __name__ == "__main__":
    main()
