"""What every benchmark needs."""

import os
import time
from pathlib import Path


def data_folder(*parts):
    if "NLBAYES_DATA" not in os.environ:
        raise SystemExit("Set NLBAYES_DATA to the folder of real data; see docs/benchmarks.md.")
    return Path(os.environ["NLBAYES_DATA"], *parts)


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start
