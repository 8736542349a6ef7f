"""What a checkout or a git revision holds besides its targets: the code that they import, and the gates."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path, PurePosixPath

from warpsmith.errors import InputError
from warpsmith.files import digest, read_text, write_atomically
from warpsmith.sources import module_at
from warpsmith.targets import registry
from warpsmith.targets.candidate import KERNEL, SPACE, TUNED
from warpsmith.targets.library import STEP_FILES, Library, released_library
from warpsmith.targets.target import CONTRACT

_GATES = ("bundle", "contracts", "emulator", "evaluators", "hardware.py")
_CODE = (".py", ".cpp", ".h", ".inc")
_DEVICE_FOLDER = "warpsmith/kernels"


def library_in(root: Path, targets: Iterable[Path]) -> Library:
    """Whatever the tree lacks comes from the installation."""
    device, host = _modules(root, f"{_DEVICE_FOLDER}/**/*.py"), dict(released_library().host)
    host |= {name: device.pop(name) for name in list(device) if name.endswith(".contract")}
    for model in registry.models().values():
        for start in (root, root / "src"):
            host |= (own := _modules(start, f"{model.package.replace('.', '/')}/**/*.py"))
            device |= {name: text for name, text in own.items() if model.is_device_code(name)}
    steps = {
        folder.resolve().name: {name: read_text(folder / name) for name in STEP_FILES if (folder / name).exists()}
        for folder in targets
    }
    from_before_models = any(root.glob(f"{_DEVICE_FOLDER}/*/{KERNEL}"))
    return Library(device, host, steps, released_library().renamed if from_before_models else {})


def _modules(root: Path, pattern: str) -> dict[str, str]:
    files = (file for file in root.glob(pattern) if file.stem != "__init__")
    return {module_at(file.relative_to(root).as_posix()): read_text(file) for file in files}


def gates_in(root: Path) -> str:
    """The hash of the gates' code, for a checkout of warpsmith. Any other tree is judged by the installed gates."""
    return _hash_of_gates(root / "warpsmith") if (root / "warpsmith/evaluators").is_dir() else installed_gates()


@cache
def installed_gates() -> str:
    return _hash_of_gates(Path(__file__).parents[1])


def _hash_of_gates(package: Path) -> str:
    paths = (path for part in _GATES for path in (package / part, *(package / part).rglob("*")))
    files = (path for path in paths if path.suffix in _CODE and path.is_file())
    return digest({file.relative_to(package).as_posix(): read_text(file) for file in files})


def check_out(name: str, scratch: Path) -> tuple[Path, Path]:
    """Of REVISION or REVISION:FOLDER in the repository around the working directory: the root, and that folder."""
    import git

    revision, _, within = name.partition(":")
    packages = ["warpsmith", *(model.package.replace(".", "/") for model in registry.models().values())]

    def wanted(path: PurePosixPath) -> bool:
        is_code = any(path.is_relative_to(start + package) for package in packages for start in ("", "src/"))
        of_a_target = path.is_relative_to(within) and path.name in (KERNEL, CONTRACT, SPACE, TUNED)
        return ".." not in path.parts and (of_a_target or (is_code and path.suffix in _CODE))

    try:
        with git.Repo(search_parent_directories=True) as repo:
            root, tree = scratch / Path(repo.working_dir).name, repo.commit(revision).tree
            for path in filter(None, repo.git.ls_tree("-r", "-z", "--name-only", tree.hexsha).split("\0")):
                if wanted(PurePosixPath(path)):
                    write_atomically(root / path, (tree / path).data_stream.read(), durable=False)
    except (git.GitError, git.BadName, git.BadObject, ValueError, IndexError):
        raise InputError(f"{name} is no run, export or folder, and no git revision here") from None
    return root, root / within
