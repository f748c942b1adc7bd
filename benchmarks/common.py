"""What every benchmark needs."""

import os
import subprocess
import sys
import time
from pathlib import Path


def data_folder(*parts):
    if "NLBAYES_DATA" not in os.environ:
        raise SystemExit("Set NLBAYES_DATA to the folder of real data; see docs/benchmarks.md.")
    return Path(os.environ["NLBAYES_DATA"], *parts)


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


def peak_memory(arguments):
    """Run the command in a process of its own, and return that process's peak in bytes."""
    code = (
        "import sys; from napari_nlbayes.cli import main; assert main(sys.argv[1:]) == 0;"
        "print(next(line for line in open('/proc/self/status') if 'VmHWM' in line))"
    )
    run = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, check=True)
    return int(run.stdout.split()[-2]) * 1024
