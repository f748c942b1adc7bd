"""Threads that each keep torch to one core.

Independent pieces of work on such threads beat torch's own parallel operations: the compiled
kernels run in parallel too, and nothing spins while another program holds a core.
"""

from concurrent.futures import ThreadPoolExecutor, wait
from threading import Barrier, Lock

import torch

_SETUP = Lock()


def core_count() -> int:
    """Return the number of cores that torch may use, which OMP_NUM_THREADS can limit."""
    with _SETUP:
        return torch.get_num_threads()


def single_core_pool(workers: int) -> ThreadPoolExecutor:
    pool, started = ThreadPoolExecutor(workers), Barrier(workers)

    def use_one_core() -> None:
        # A thread reads torch's global count at its first use, and keeps its own after that.
        torch.get_num_threads()
        torch.set_num_threads(1)
        started.wait()

    with _SETUP:
        cores = torch.get_num_threads()
        wait([pool.submit(use_one_core) for _ in range(workers)])
        torch.set_num_threads(cores)
    return pool
