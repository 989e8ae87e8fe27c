"""Process-wide set-up, for the command line and for Ray's workers."""

import ctypes
import logging
import platform
import sys

# Parameters of glibc's mallopt.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
MALLOC_THRESHOLD_BYTES = 256 << 20


def prepare_process(quiet: bool = False) -> None:
    """Configure logging and the allocator. With `quiet`, only warnings and errors are logged."""
    log = logging.getLogger("gsvln")
    log.handlers = [_TqdmHandler()]
    log.propagate = False
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    # By default glibc returns each large tensor's pages to the kernel, so the next tensor page-faults them in again.
    if platform.libc_ver()[0] == "glibc":
        for parameter in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(parameter, MALLOC_THRESHOLD_BYTES)


class _TqdmHandler(logging.Handler):
    """Writes messages to stderr, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(f"gsvln: {record.getMessage()}", sys.stderr)
