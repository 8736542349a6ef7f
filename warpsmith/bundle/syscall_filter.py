"""The sandbox's seccomp policy, by the names of system calls. libseccomp has their numbers on each architecture.

Importing this module loads libseccomp, and fails without it.
"""

import errno
import os

import pyseccomp as seccomp

_ALLOWED = {
    "opening files, where Landlock lets it": "open openat close dup dup2 dup3 flock umask",
    "reading and writing": "read readv pread64 write writev pwrite64 lseek fsync ftruncate poll ppoll",
    "looking at files": "stat fstat lstat newfstatat statx access faccessat faccessat2 readlink readlinkat",
    "folders": "getcwd chdir getdents64 mkdir mkdirat rmdir rename renameat unlink unlinkat",
    "memory": "brk mmap mprotect mremap munmap madvise",
    "its own signals": "rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall",
    "threads": "futex set_robust_list rseq sched_yield sched_getaffinity exit exit_group",
    "time": "time gettimeofday clock_gettime clock_getres nanosleep clock_nanosleep",
    "facts": "getpid gettid getuid geteuid getgid getegid getrusage uname sysinfo getrandom",
}
_CLONE_THREAD = 0x10000
# From F_DUPFD to F_SETLKW, and F_DUPFD_CLOEXEC. The next, F_SETOWN, would send signals to other processes.
_FCNTL_COMMANDS = (*range(8), 1030)


def build(architecture: int = seccomp.Arch.NATIVE) -> seccomp.SyscallFilter:
    """For the calling process. A name that the architecture lacks, such as `open` on aarch64, is left out."""
    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))
    rules.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.KILL_PROCESS)  # another ABI has other numbers
    rules.remove_arch(seccomp.Arch.NATIVE)
    rules.add_arch(architecture)
    for name in " ".join(_ALLOWED.values()).split():
        rules.add_rule(seccomp.ALLOW, name)
    for command in _FCNTL_COMMANDS:
        rules.add_rule(seccomp.ALLOW, "fcntl", seccomp.Arg(1, seccomp.EQ, command))
    rules.add_rule(seccomp.ALLOW, "tgkill", seccomp.Arg(0, seccomp.EQ, os.getpid()))  # for abort()
    rules.add_rule(seccomp.ALLOW, "clone", seccomp.Arg(0, seccomp.MASKED_EQ, _CLONE_THREAD, _CLONE_THREAD))
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")  # its flags cannot be inspected; libc falls back to clone
    rules.add_rule(seccomp.ERRNO(errno.ENOTTY), "ioctl")
    return rules
