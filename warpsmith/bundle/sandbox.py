"""Confines the calling process for good, with Landlock, seccomp and resource limits.

Landlock limits files to a list to read and one folder to write. The seccomp filter allows only the
system calls that a compiler needs, so there are no sockets, processes or signals to others.
"""

import ctypes
import os
import platform
import resource
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

_MACHINES = ("x86_64", "aarch64")

_LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 444, 445, 446
_WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE = 1 << 1, 1 << 2, 1 << 3, 1 << 14
_CHANGE_ENTRIES = 1 << 4 | 1 << 5 | 1 << 7 | 1 << 8  # remove and make folders and plain files
_PR_SET_PDEATHSIG, _PR_GET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 1, 21, 38
_INSTALL_LIBSECCOMP = "install 2.5 or later with `apt-get install libseccomp2` or `dnf install libseccomp`"


def _libc_call(name: str, *arguments: int | bytes | None) -> int:
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    result = int(function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def missing_support() -> str | None:
    """Why this machine cannot confine a process, or None if it can. It loads libseccomp."""
    if sys.platform != "linux" or platform.machine() not in _MACHINES:
        return "the sandbox needs Linux on x86-64 or aarch64"
    try:
        _libc_call("syscall", _LANDLOCK_CREATE, None, 0, 1)
    except OSError as error:
        return f"the kernel offers no Landlock ({error.strerror}); it needs Linux 5.13 or later with Landlock enabled"
    try:
        _libc_call("prctl", _PR_GET_SECCOMP, 0, 0, 0, 0)
    except OSError as error:
        return f"the kernel offers no seccomp ({error.strerror})"
    try:
        from warpsmith.bundle import syscall_filter
    except (RuntimeError, OSError) as error:
        return f"libseccomp cannot be loaded ({error}); {_INSTALL_LIBSECCOMP}"
    try:
        syscall_filter.build()
    except OSError as error:
        return f"libseccomp refuses the filter ({error.strerror}), perhaps for its age; {_INSTALL_LIBSECCOMP}"
    return None


def die_with_parent() -> None:
    _libc_call("prctl", _PR_SET_PDEATHSIG, 9, 0, 0, 0)


def limit_resources(extra_memory: int, file_bytes: int) -> None:
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = {
        resource.RLIMIT_AS: mapped + extra_memory,
        resource.RLIMIT_FSIZE: file_bytes,
        resource.RLIMIT_NOFILE: 256,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard),) * 2)


def confine(readable: Iterable[Path], listable: Iterable[Path], writable: Path) -> None:
    """Call with one thread only, as after a fork: other threads would stay free."""
    from warpsmith.bundle import syscall_filter  # not at the top: an unconfined compiler works without libseccomp

    _libc_call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _libc_call("capset", struct.pack("Ii", 0x20080522, 0), bytes(24))  # root keeps no capability
    _restrict_files(readable, listable, writable)
    syscall_filter.build().load()


def _restrict_files(readable: Iterable[Path], listable: Iterable[Path], writable: Path) -> None:
    """Landlock is three system calls, with the same numbers on every architecture."""
    version = _libc_call("syscall", _LANDLOCK_CREATE, None, 0, 1)
    handled = (1 << {1: 13, 2: 14, 3: 15, 4: 15}.get(version, 16)) - 1
    ruleset = _libc_call("syscall", _LANDLOCK_CREATE, struct.pack("Q", handled), 8, 0)
    rules = [(path, _READ_FILE | _READ_DIR * path.is_dir()) for path in readable if path.exists()]
    rules += [(path, _READ_DIR) for path in listable if path.is_dir()]
    rules.append((Path(os.devnull), _READ_FILE | _WRITE_FILE))
    rules.append((writable, _READ_FILE | _READ_DIR | _WRITE_FILE | _TRUNCATE | _CHANGE_ENTRIES))
    for path, access in rules:
        descriptor = os.open(path, os.O_PATH)
        _libc_call("syscall", _LANDLOCK_ADD, ruleset, 1, struct.pack("=Qi", access & handled, descriptor), 0)
        os.close(descriptor)
    _libc_call("syscall", _LANDLOCK_RESTRICT, ruleset, 0)
    os.close(ruleset)
