"""The filters for x86-64 and aarch64, built here and interpreted as the kernel would."""

import contextlib
import errno
import functools
import operator
import os
import struct
import tempfile

import pyseccomp as seccomp
import pytest

from warpsmith.bundle import syscall_filter

X86, ARM = seccomp.Arch.X86_64, seccomp.Arch.AARCH64
ALLOW, DENY = seccomp.ALLOW, seccomp.ERRNO(errno.EPERM)
LOAD, AND, JUMP, RETURN = 0x20, 0x54, 0x05, 0x06
BRANCHES = {0x15: operator.eq, 0x25: operator.gt, 0x35: operator.ge, 0x45: operator.and_}


@functools.cache
def program(architecture):
    with tempfile.TemporaryFile() as file:
        syscall_filter.build(architecture).export_bpf(file)
        file.seek(0)
        return list(struct.iter_unpack("<HBBI", file.read()))


def answer(architecture, number, arguments=(), caller=None):
    """Classic BPF over struct seccomp_data."""
    data = struct.pack("<IIQ6Q", number, caller or architecture, 0, *(*arguments, 0, 0, 0, 0, 0, 0)[:6])
    at = value = 0
    while True:
        code, if_true, if_false, constant = program(architecture)[at]
        at += 1
        if code == RETURN:
            return constant
        if code == LOAD:
            [value] = struct.unpack_from("<I", data, constant)
        elif code == AND:
            value &= constant
        elif code == JUMP:
            at += constant
        else:
            at += if_true if BRANCHES[code](value, constant) else if_false


def answers(architecture):
    """By name. A number that has none must be denied."""
    found = {}
    for number in range(1024):
        name = None
        with contextlib.suppress(ValueError):
            name = seccomp.resolve_syscall(architecture, number).decode()
        if name:
            found[name] = answer(architecture, number)
        else:
            assert answer(architecture, number) == DENY
    return found


def test_aarch64_allows_and_denies_the_same_calls():
    x86, arm = answers(X86), answers(ARM)
    assert len(arm) > 300 and arm == {name: x86.get(name, DENY) for name in arm}
    only_x86 = {name for name in x86.keys() - arm.keys() if x86[name] != DENY}
    older_forms = "open stat lstat poll access dup2 rename mkdir rmdir unlink readlink time"
    assert only_x86 == set(older_forms.split())
    for name in "openat newfstatat ppoll faccessat dup3 renameat mkdirat unlinkat readlinkat clock_gettime".split():  # noqa: SIM905
        assert arm[name] == ALLOW


@pytest.mark.parametrize(
    ("numbers", "arguments", "expected"),
    [
        pytest.param((257, 56), (), ALLOW, id="openat"),
        pytest.param((41, 198), (), DENY, id="socket"),
        pytest.param((59, 221), (), DENY, id="execve"),
        pytest.param((62, 129), (), DENY, id="kill"),
        pytest.param((101, 117), (), DENY, id="ptrace"),
        pytest.param((268, 53), (), DENY, id="fchmodat"),
        pytest.param((425, 425), (), DENY, id="io_uring_setup"),
        pytest.param((56, 220), (0x3D0F00,), ALLOW, id="clone of a thread"),
        pytest.param((56, 220), (0x1200011,), DENY, id="clone of a process"),
        pytest.param((435, 435), (), seccomp.ERRNO(errno.ENOSYS), id="clone3"),
        pytest.param((16, 29), (), seccomp.ERRNO(errno.ENOTTY), id="ioctl"),
        pytest.param((72, 25), (3, 7), ALLOW, id="F_SETLKW"),
        pytest.param((72, 25), (3, 1030), ALLOW, id="F_DUPFD_CLOEXEC"),
        pytest.param((72, 25), (3, 8), DENY, id="F_SETOWN"),
        pytest.param((72, 25), (3, 15), DENY, id="F_SETOWN_EX"),
        pytest.param((234, 131), (os.getpid(),), ALLOW, id="tgkill of itself"),
        pytest.param((234, 131), (os.getpid() + 1,), DENY, id="tgkill of another"),
    ],
)
def test_calls_by_the_kernels_own_numbers(numbers, arguments, expected):
    assert [answer(X86, numbers[0], arguments), answer(ARM, numbers[1], arguments)] == [expected] * 2


def test_a_call_through_another_abi_kills_the_process():
    assert answer(X86, 3, caller=seccomp.Arch.X86) == seccomp.KILL_PROCESS
    assert answer(X86, 0x40000000) == seccomp.KILL_PROCESS  # x32
    assert answer(ARM, 3, caller=seccomp.Arch.ARM) == seccomp.KILL_PROCESS
