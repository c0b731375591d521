"""Settings of the whole process. They are changed only in the command's own processes, never in a caller's."""

import ctypes
import gc
import platform

_is_ours = False


def take_over_process() -> None:
    """Declare that nothing else runs here. At Python's usual rate, collecting cycles is a fifth of torch's import."""
    global _is_ours
    _is_ours = True
    gc.set_threshold(100_000)


def keep_freed_memory() -> None:
    """Stop glibc from returning every large freed block to the kernel, which must zero its pages at each step."""
    if _is_ours and platform.libc_ver()[0] == "glibc":
        libc, trim_threshold, mmap_max = ctypes.CDLL(None), -1, -4
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def release_freed_memory() -> None:
    """Give back what one phase of the work has freed, so that the next does not pile up on it."""
    gc.collect()  # Hooks tie a model into cycles.
    if _is_ours and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
