"""Runs `python -m MODULE` in a fork of a process that has imported vLLM already, which is most of a start.

That process has loaded no plugin and built no engine, so each fork finds its own site's plugin as a new process would.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["rig.preloaded"])


def run(module, arguments, packages, environment, folder, timeout):
    log, arguments = folder / "output.log", list(map(str, arguments))
    process = _FORKS.Process(target=_main, args=(module, arguments, packages, environment, log))
    process.start()
    process.join(timeout)
    process.kill()
    process.join()
    return subprocess.CompletedProcess([module, *arguments], process.exitcode, log.read_text(errors="replace"))


def _main(module, arguments, packages, environment, log):
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.chdir(log.parent)
    os.environ.update(environment)
    sys.path += [str(packages)] if packages else []
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)
