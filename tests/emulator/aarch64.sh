#!/usr/bin/env bash
# Cross-builds the core for aarch64 and tests it under qemu-user, on an x86-64 Debian machine: `make test-aarch64`.
# It needs no root, and writes only under build/aarch64.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$PWD/build/aarch64
root=$work/root
site=$work/site
python=$work/python

for tool in aarch64-linux-gnu-g++ qemu-aarch64 cmake; do
  if ! command -v $tool >/dev/null; then
    echo "$tool is missing; install it with: apt-get install g++-aarch64-linux-gnu qemu-user cmake" >&2
    exit 2
  fi
done

# Debian's arm64 Python, unpacked by an apt whose state is apart from the system's.
if [ ! -e "$work/installed" ]; then
  mkdir -p "$work"/apt/{lists,archives}/partial "$root"
  touch "$work/apt/status"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State="$work/apt"
    -o Dir::State::status="$work/apt/status" -o Dir::Cache="$work/apt")
  "${apt[@]}" update
  "${apt[@]}" install --yes --download-only --no-install-recommends python3 libpython3-dev libstdc++6
  for package in "$work"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
  [ -e "$root/lib" ] || ln -s usr/lib "$root/lib"
  printf '#!/bin/sh\nexec qemu-aarch64 -L "%s" "%s/usr/bin/python3" "$@"\n' "$root" "$root" >"$python"
  chmod +x "$python"
  .venv/bin/python -m pip install --quiet --upgrade --target "$site" --only-binary :all: \
    --platform manylinux_2_28_aarch64 --python-version "$("$python" -c 'import platform; print(platform.python_version())')" \
    nanobind "numpy==$(.venv/bin/python -c 'import numpy; print(numpy.__version__)')"
  touch "$work/installed"
fi

cmake -S . -B "$work/objects" --log-level WARNING -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter \"$root/usr/include\"" \
  -DPython_EXECUTABLE="$python" -DPython_INCLUDE_DIR="$(echo "$root"/usr/include/python3.*)" \
  -Dnanobind_DIR="$site/nanobind/cmake"
cmake --build "$work/objects" --parallel 2
rm -rf "$site/warpsmith"
cp -r warpsmith "$site"
cmake --install "$work/objects" --prefix "$site"

# pytest is pure Python, and ptxas runs as a process of the host, so both come from .venv.
host=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
on_arm() { PYTHONPATH="$site:tests:tests/emulator:$host" PYTHONSAFEPATH=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$python" "$@"; }
on_arm -m pytest -p pytest_timeout --noconftest --quiet tests/emulator/test_{faults,known_faults,races}.py
PYTHONPATH=tests .venv/bin/python tests/emulator/digests.py >"$work/host.txt"
on_arm tests/emulator/digests.py >"$work/aarch64.txt"
diff "$work/host.txt" "$work/aarch64.txt"
echo "all $(wc -l <"$work/host.txt") digests are the same on aarch64 as on this machine"
