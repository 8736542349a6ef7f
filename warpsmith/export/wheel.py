"""Packs a manifest, its files and the plugin into a wheel with an import name of its own."""

import base64
import hashlib
import io
import json
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

from warpsmith import __version__
from warpsmith.files import write_atomically
from warpsmith.models.kimi_k3.deployment import VLLM_VERSION
from warpsmith.export.runtime.manifest import MANIFEST, PACKAGE, Manifest

_ROOT = Path(__file__).parents[1]
_CARRIED = (
    "errors.py", "files.py", "bundle/__init__.py", "bundle/format.py", "device/__init__.py", "device/driver.py",
    "device/rounds.py", "serving/__init__.py", "serving/deployment.py", "serving/manifest.py",
    "schema.py", "serving/model_shape.py", "serving/plugin/*.py",
)  # fmt: skip


def plugin_code() -> dict[str, bytes]:
    """Our own modules under the wheel's name, so that it neither needs warpsmith nor collides with it."""
    code = {
        path.relative_to(_ROOT).as_posix(): re.sub(
            rb"(?m)^(\s*from )warpsmith\b", rb"\1" + PACKAGE.encode(), path.read_bytes()
        )
        for pattern in _CARRIED
        for path in sorted(_ROOT.glob(pattern))
    }
    return {"__init__.py": b'"""Verified decode kernels for vLLM. See manifest.json."""\n', **code}


def write_wheel(folder: Path, manifest: Manifest, files: Mapping[str, bytes]) -> Path:
    """The wheel appears whole or not at all. Equal contents give equal bytes."""
    sealed, deployment = manifest.sealed(), manifest.deployment
    version = f"{__version__}+{deployment.gpu.replace('-', '.')}.tp{deployment.tp}.x{sealed['id'][:12]}"
    info = f"{PACKAGE}-{version}.dist-info"
    members = {f"{PACKAGE}/{path}": data for path, data in files.items()}
    texts = {
        f"{PACKAGE}/{MANIFEST}": json.dumps(sealed, indent=1),
        f"{info}/METADATA": (
            f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: {version}\n"
            f"Summary: Verified Kimi K3 decode kernels for {deployment.gpu} at TP{deployment.tp}\n"
            f"Requires-Python: >=3.11\nRequires-Dist: vllm=={VLLM_VERSION}\n"
        ),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: warpsmith\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[vllm.general_plugins]\nwarpsmith = {PACKAGE}.serving.plugin:register\n",
    }
    members |= {path: text.encode() for path, text in texts.items()}
    record = [
        f"{path},sha256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip('=')},{len(data)}\n"
        for path, data in members.items()
    ]
    members[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, data in members.items():
            member = zipfile.ZipInfo(path)
            member.external_attr = 0o100644 << 16
            archive.writestr(member, data, zipfile.ZIP_DEFLATED)
    write_atomically(wheel := folder / f"{PACKAGE}-{version}-py3-none-any.whl", buffer.getvalue())
    return wheel
