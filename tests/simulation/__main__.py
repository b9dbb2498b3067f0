"""Plays many schedules on several cores, and prints the rate: `python -m tests.simulation 1000000`."""

import argparse
import gc
import os
import time
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.test_crashes import sweep

_BATCH = 1000
"""Schedules in one piece of work. Each seed gives at least one, so no two pieces share a seed."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schedules", type=int)
    parser.add_argument("--cores", type=int, default=os.cpu_count())
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    starts = range(0, arguments.schedules, _BATCH)
    counts = [min(_BATCH, arguments.schedules - start) for start in starts]
    began, played = time.monotonic(), 0
    pool = ProcessPoolExecutor(arguments.cores, initializer=gc.set_threshold, initargs=[50_000])
    try:
        seeds = (arguments.first_seed + start for start in starts)
        for count, _ in zip(counts, pool.map(sweep, seeds, counts), strict=True):
            played += count
            rate = played / (time.monotonic() - began)
            print(f"{played:,} schedules passed, {rate:,.0f} a second on {arguments.cores} cores", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()
