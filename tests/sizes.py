"""The sizes of soaks and sweeps. CI runs a sample of each, and `make test-soak` the whole."""

import os


def size(sample, whole):
    return whole if os.environ.get("FARHAND_TEST_WHOLE") else sample
