"""A `sitecustomize` that takes from a process what only Linux has."""

import ctypes
import mmap
import os
import resource
import sys

ONLY_ON_LINUX = {
    os: ("sched_", "SCHED_", "memfd_", "pidfd_", "eventfd", "posix_fadvise", "posix_fallocate"),
    mmap: ("MADV_HUGEPAGE", "MADV_NOHUGEPAGE", "MAP_POPULATE", "MAP_NORESERVE"),
    resource: ("RUSAGE_THREAD",),
}
ONLY_IN_GLIBC = ("mallopt", "malloc_trim", "prctl", "syscall")


class Library(ctypes.CDLL):
    def __getitem__(self, name):
        if name in ONLY_IN_GLIBC:
            raise AttributeError(name)
        return super().__getitem__(name)


def refuse_limit(kind, limits):
    raise ValueError("current limit exceeds maximum limit")  # as macOS does for memory


def hide_proc_and_sys(event, arguments):
    """From xllm only: libraries such as psutil have other means on other systems."""
    if event not in ("open", "os.listdir", "os.scandir"):
        return
    if not str(arguments[0]).startswith(("/proc", "/sys")):
        return

    caller = sys._getframe(1)
    while caller.f_globals["__name__"].partition(".")[0] in sys.stdlib_module_names:
        caller = caller.f_back
    if caller.f_globals["__name__"].startswith("xllm"):
        raise FileNotFoundError(arguments[0])


for module, prefixes in ONLY_ON_LINUX.items():
    for name in [name for name in dir(module) if name.startswith(prefixes)]:
        delattr(module, name)
ctypes.CDLL = Library
resource.setrlimit = refuse_limit
sys.addaudithook(hide_proc_and_sys)
