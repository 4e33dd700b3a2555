"""Allocator settings for programs that own their process: the CLI and the recipes.

glibc returns large blocks to the system as they are freed, so every batch or image causes new page
faults. On a CPU they can take a third of a training step.
"""

import ctypes
import os
import platform

# Parameters of mallopt(3).
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def configure_allocator() -> None:
    """Make glibc keep freed memory for reuse until the process exits.

    Does nothing with another C library, or if a `MALLOC_*` variable or `GLIBC_TUNABLES` is set.
    The setting is process-wide and irreversible, so library code must not call this.
    """
    is_configured = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if is_configured or platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    libc.mallopt(M_MMAP_MAX, 0)
