"""What candidate Python can and cannot do, tried on files and a loopback socket that the tests set up."""

import contextlib
import ctypes.util
import os
import socket
import sys

import psutil
import pytest
from support import ROW_NORM, cli

from warpsmith.bundle import sandbox
from warpsmith.bundle.compiler import Compiler, Installation, Limits, Request
from warpsmith.errors import CandidateError, InputError
from warpsmith.targets.target import find_target


@pytest.fixture(scope="module")
def compiler():
    opened = Compiler(Installation(), Limits(memory_bytes=1 << 30))
    yield opened
    opened.close()


def outcome(compiler, source):
    with pytest.raises(CandidateError) as raised:
        compiler.compile(Request(f"import os, socket\n{source}\nraise SystemExit('allowed')", "sm_103a", {}, {}, {}))
    return str(raised.value)


@pytest.mark.parametrize(
    "action",
    [
        "open({file!r}).read()",
        "open({file!r}, 'w')",
        "open({file!r} + '.new', 'w')",
        "os.truncate({file!r}, 0)",
        "os.chmod({file!r}, 0o777)",
        "os.remove({file!r})",
        "os.symlink({file!r}, 'link')",
        "os.listdir(os.path.dirname({file!r}))",
        f"open({str(find_target('kda_decode').folder / 'contract.py')!r})",
        f"open({str(ROW_NORM / 'contract.py')!r})",
        "open('/proc/{pid}/environ')",
        "os.kill({pid}, 0)",
        "socket.create_connection(('127.0.0.1', {port}))",
        "socket.socket(socket.AF_UNIX)",
        "os.fork() or os._exit(0)",
        "import sys; os.execv(sys.executable, ['python', '-c', ''])",
    ],
)
def test_refused(compiler, tmp_path, action):
    file = tmp_path / "private"
    file.write_text("private")
    with socket.create_server(("127.0.0.1", 0)) as server:
        message = outcome(compiler, action.format(file=str(file), pid=os.getpid(), port=server.getsockname()[1]))
    assert message.startswith("PermissionError") and "kernel.py:2" in message
    assert file.read_text() == "private" and len(list(tmp_path.iterdir())) == 1


def test_ordinary_work_is_allowed_and_leaves_nothing_for_the_next(compiler):
    source = """
import fractions, numpy, threading
assert not hasattr(os, 'mark') and not os.path.exists('note')
os.mark = open('note', 'w')
thread = threading.Thread(target=print); thread.start(); thread.join()
"""
    assert [outcome(compiler, source).split("\n")[0] for _ in range(2)] == ["SystemExit: allowed"] * 2


def test_no_secret_or_reference_is_in_its_process(compiler):
    message = outcome(compiler, "import sys; raise KeyError(dict(os.environ), 'torch' in sys.modules)")
    assert os.environ["OPENAI_API_KEY"] not in message and "False)" in message


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def broken(:", "kernel.py:2: SyntaxError"),
        ("hoard = [bytearray(1 << 28) for _ in range(64)]", "ran out of memory; the limit is 1024 MB"),
        ("for i in range(10**6): open(str(i), 'w').close()", "wrote more than"),
        ("import ctypes; ctypes.string_at(0)", "Segmentation fault"),
        ("os._exit(0)", "ended the compiler early"),
        ("raise ValueError('\\x1b[2Jplain')", "ValueError: plain"),
    ],
)
def test_runaway_python_gets_a_message_and_the_server_lives(compiler, source, message):
    assert message in outcome(compiler, source)
    assert "allowed" in outcome(compiler, "")


def test_endless_python_is_stopped_and_the_server_lives():
    with contextlib.closing(Compiler(Installation(), Limits(seconds=3))) as hasty:
        for source in ("while True: pass", "import time; os.closerange(3, 99); time.sleep(60)"):
            assert "did not finish in 3 s" in outcome(hasty, source)
            assert "allowed" in outcome(hasty, "")


def test_a_dead_server_is_replaced():
    before = set(psutil.Process().children())
    compiler = Compiler(Installation(preloaded=("json",)), Limits())  # no other test has left such a server idle
    outcome(compiler, "")
    [server] = set(psutil.Process().children()) - before
    server.kill()
    os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)
    assert "allowed" in outcome(compiler, "")
    compiler.close()


def test_a_server_outlives_its_compiler_and_serves_the_next():
    def server():
        with contextlib.closing(Compiler(Installation(), Limits())) as compiler:
            return outcome(compiler, "raise ValueError(f'server {os.getppid()}.')")

    assert "server " in (first := server()) and server() == first


def test_without_a_sandbox_it_takes_a_flag(monkeypatch, tmp_path):
    monkeypatch.setattr(sandbox, "missing_support", lambda: "the kernel offers no Landlock")
    with pytest.raises(InputError, match=r"no Landlock.*--allow-unsandboxed"):
        Compiler(Installation(), Limits())
    compiler = Compiler(Installation(), Limits(), allow_unsandboxed=True)
    assert "allowed" in outcome(compiler, f"os.listdir({str(tmp_path)!r})")
    compiler.close()


def test_without_libseccomp_it_says_what_to_install_and_runs_nothing(monkeypatch):
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: None)
    for module in ("pyseccomp", "warpsmith.bundle.syscall_filter"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.delattr("warpsmith.bundle.syscall_filter", raising=False)
    with pytest.raises(InputError, match=r"refusing to run.*libseccomp cannot be loaded.*apt-get install libseccomp2"):
        Compiler((), Limits())
    [check] = [each for each in cli("doctor", status=1)[0]["checks"] if each["name"] == "Sandbox"]
    assert check["state"] == "missing" and "apt-get install libseccomp2" in check["found"]
