"""The process in which script.py runs a script. It logs each launch and finding as it comes."""

import atexit
import dataclasses
import gc
import importlib.util
import json
import os
import runpy
import sys
import traceback
from pathlib import Path


def _import_warpsmith(core: str) -> None:
    """The one that started this process, and nothing else from its environment."""
    package = Path(__file__).parents[2]
    spec = importlib.util.spec_from_file_location(package.name, package / "__init__.py")
    assert spec and spec.loader
    spec.loader.exec_module(sys.modules.setdefault(package.name, importlib.util.module_from_spec(spec)))
    importlib.import_module("warpsmith.emulator").__path__.append(str(Path(core).parent))


def main() -> None:
    settings, script = json.loads(sys.argv[1]), sys.argv[2]
    sys.argv = sys.argv[2:]
    file, seen = os.open(settings["log"], os.O_WRONLY | os.O_APPEND), set[str]()

    def log(kind: str, value: object = None) -> None:
        line = json.dumps([kind, value]) + "\n"
        if value is None or line not in seen:
            seen.add(line)
            os.write(file, line.encode())

    gc.set_threshold(50_000)  # as in the command itself: at the default, collections slow the imports and the compiler
    _import_warpsmith(settings["core"])
    from warpsmith.emulator.check.gpu import Options
    from warpsmith.emulator.check.session import Session
    from warpsmith.errors import ToolFault
    from warpsmith.hardware import gpu_named

    options = Options(**settings["options"])
    session = Session(
        gpu_named(settings["gpu"]),
        options,
        lambda each: log("finding", dataclasses.asdict(each)),
        lambda: log("launch"),
    )

    def finish() -> None:
        try:
            session.finish()
        except ToolFault as fault:
            traceback.print_exc()
            log("fault", str(fault))
        log("end")

    atexit.register(finish)  # for what the script's own threads and exit handlers launch
    log("ready")
    sys.path.insert(0, str(Path(script).resolve().parent))
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:  # as Python itself would show it
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)
    finally:
        finish()


if __name__ == "__main__":
    main()
