"""Confines the calling process for good, with Landlock, seccomp and resource limits.

Landlock limits files to a list to read and one folder to write. The seccomp filter allows only the
system calls that a compiler needs, so there are no sockets, processes or signals to others.
"""

import ctypes
import errno
import os
import platform
import resource
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

# name: (x86-64, aarch64); None where the architecture has no such call
_ALLOWED: dict[str, tuple[int, int | None]] = {
    "read": (0, 63), "write": (1, 64), "open": (2, None), "close": (3, 57), "stat": (4, None), "fstat": (5, 80),
    "lstat": (6, None), "poll": (7, None), "lseek": (8, 62), "mmap": (9, 222), "mprotect": (10, 226),
    "munmap": (11, 215), "brk": (12, 214), "rt_sigaction": (13, 134), "rt_sigprocmask": (14, 135),
    "rt_sigreturn": (15, 139), "pread64": (17, 67), "pwrite64": (18, 68), "readv": (19, 65), "writev": (20, 66),
    "access": (21, None), "sched_yield": (24, 124), "mremap": (25, 216), "madvise": (28, 233), "dup": (32, 23),
    "dup2": (33, None), "nanosleep": (35, 101), "getpid": (39, 172), "exit": (60, 93), "uname": (63, 160),
    "flock": (73, 32), "fsync": (74, 82), "ftruncate": (77, 46), "getcwd": (79, 17), "chdir": (80, 49),
    "rename": (82, None), "mkdir": (83, None), "rmdir": (84, None), "unlink": (87, None), "readlink": (89, None),
    "umask": (95, 166), "gettimeofday": (96, 169), "getrusage": (98, 165), "sysinfo": (99, 179),
    "getuid": (102, 174), "getgid": (104, 176), "geteuid": (107, 175), "getegid": (108, 177),
    "sigaltstack": (131, 132), "gettid": (186, 178), "time": (201, None), "futex": (202, 98),
    "sched_getaffinity": (204, 123), "getdents64": (217, 61), "restart_syscall": (219, 128),
    "clock_gettime": (228, 113), "clock_getres": (229, 114), "clock_nanosleep": (230, 115), "exit_group": (231, 94),
    "openat": (257, 56), "mkdirat": (258, 34), "newfstatat": (262, 79), "unlinkat": (263, 35), "renameat": (264, 38),
    "readlinkat": (267, 78), "faccessat": (269, 48), "ppoll": (271, 73), "set_robust_list": (273, 99),
    "dup3": (292, 24), "getrandom": (318, 278), "statx": (332, 291), "rseq": (334, 293), "faccessat2": (439, 439),
}  # fmt: skip
_GUARDED = {"ioctl": (16, 29), "clone": (56, 220), "fcntl": (72, 25), "tgkill": (234, 131), "clone3": (435, 435)}
_AUDIT_ARCH = (0xC000003E, 0xC00000B7)
_MACHINES = ("x86_64", "aarch64")

_LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 444, 445, 446
_WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE = 1 << 1, 1 << 2, 1 << 3, 1 << 14
_CHANGE_ENTRIES = 1 << 4 | 1 << 5 | 1 << 7 | 1 << 8  # remove and make folders and plain files
_PR_SET_PDEATHSIG, _PR_GET_SECCOMP, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 1, 21, 22, 38


def _libc_call(name: str, *arguments: int | bytes | None) -> int:
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    result = int(function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def missing_support() -> str | None:
    """Why this machine cannot confine a process, or None if it can."""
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
    _libc_call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _libc_call("capset", struct.pack("Ii", 0x20080522, 0), bytes(24))  # root keeps no capability
    _restrict_files(readable, listable, writable)
    program = _system_call_filter(_MACHINES.index(platform.machine()))
    code = ctypes.create_string_buffer(program)
    _libc_call("prctl", _PR_SET_SECCOMP, 2, struct.pack("HP", len(program) // 8, ctypes.addressof(code)), 0, 0)


def _restrict_files(readable: Iterable[Path], listable: Iterable[Path], writable: Path) -> None:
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


def _system_call_filter(machine: int) -> bytes:
    """Classic BPF over struct seccomp_data: the call's number at 0, the ABI at 4, arguments from 16."""
    load, equal, above, any_bit, finish = 0x20, 0x15, 0x25, 0x45, 0x06
    allow, kill = (finish, 0, 0, 0x7FFF0000), (finish, 0, 0, 0x80000000)

    def fail(code: int) -> tuple[int, int, int, int]:
        return finish, 0, 0, 0x50000 | code

    deny = fail(errno.EPERM)
    guards = {
        "ioctl": [fail(errno.ENOTTY)],
        "clone": [(load, 0, 0, 16), (any_bit, 0, 1, 0x10000), allow, deny],  # threads, not processes
        "clone3": [fail(errno.ENOSYS)],  # its flags cannot be inspected; libc falls back to clone
        "fcntl": [(load, 0, 0, 24), (equal, 1, 0, 1030), (above, 1, 0, 7), allow, deny],  # F_SETOWN sends signals
        "tgkill": [(load, 0, 0, 16), (equal, 0, 1, os.getpid()), allow, deny],  # for abort()
    }
    program = [(load, 0, 0, 4), (equal, 1, 0, _AUDIT_ARCH[machine]), kill, (load, 0, 0, 0)]
    for numbers in _ALLOWED.values():
        if (number := numbers[machine]) is not None:
            program += [(equal, 0, 1, number), allow]
    for name, guard in guards.items():
        program += [(equal, 0, len(guard), _GUARDED[name][machine]), *guard]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, deny])
