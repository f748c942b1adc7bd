"""Where torch computes, in what precision, and on how many cores."""

from collections.abc import Callable
from threading import Lock, Thread
from typing import ParamSpec, TypeVar

import torch

from napari_nlbayes.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")

CPU = torch.device("cpu")

_SETTING_THREADS = Lock()


def choose_device(name: str) -> torch.device:
    """Return the device of this name: "auto" (CUDA if present), "cpu", "cuda[:N]" or "mps"."""
    name = str(name).strip().lower()
    available = ["cpu"]
    if torch.cuda.is_available():
        available += ["cuda", *(f"cuda:{number}" for number in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        available.append("mps")
    if name == "auto":
        return torch.device("cuda" if "cuda" in available else "cpu")
    if name not in available:
        raise InputError(
            f"This computer has no device {name!r}; choose from auto, {', '.join(available)}."
        )
    return torch.device(name)


def choose_precision(name: str) -> torch.dtype:
    """Return the type for the network's layers on the CPU: "auto", "float32" or "bfloat16"."""
    # Without these instructions bfloat16 is emulated, which is slower than float32.
    is_fast = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if name == "bfloat16" or (name == "auto" and is_fast) else torch.float32


def is_out_of_memory(error: RuntimeError) -> bool:
    # MPS raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def takeover_note(device: torch.device, error: RuntimeError) -> str:
    """Tell the user why the processor is doing a device's work."""
    cause = "out of memory" if is_out_of_memory(error) else str(error).partition("\n")[0]
    return f"The {device.type} device failed ({cause}), so the CPU took over."


def on_one_core(work: Callable[P, T]) -> Callable[P, T]:
    """Wrap work for a pool thread, so that torch takes no further cores for it.

    That beats torch's own parallel operations: the compiled kernels run side by side too, nothing
    spins while another program holds a core, and results round alike on any number of cores.
    """

    def limited(*arguments: P.args, **options: P.kwargs) -> T:
        with _SETTING_THREADS:
            if (usual := torch.get_num_threads()) > 1:
                torch.set_num_threads(1)
                # That also set the count which new threads start with. Another thread undoes it.
                restoring = Thread(target=torch.set_num_threads, args=(usual,))
                restoring.start()
                restoring.join()
        return work(*arguments, **options)

    return limited
