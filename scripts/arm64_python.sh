#!/usr/bin/env bash
# Makes FOLDER/bin/python: Debian's Python for Arm64 with PyTorch, pytest and this checkout, which runs under qemu-user.
# Usage: scripts/arm64_python.sh FOLDER. It needs Debian 12 and its package qemu-user, and changes nothing elsewhere.
set -euo pipefail
cd "$(dirname "$0")/.."
command -v qemu-aarch64 >/dev/null || { echo "qemu-aarch64 is missing: apt-get install qemu-user" >&2; exit 1; }
# Python looks for a virtual environment one folder above itself, and in bin it cannot find one that holds FOLDER.
mkdir -p "$1/bin"
folder=$(realpath "$1")
site=$folder/root/usr/local/lib/python3.11/dist-packages

if [ ! -x "$folder/bin/python" ]; then
  mkdir -p "$folder"/apt/{lists,archives}/partial
  touch "$folder/apt/status"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
    -o "Dir::State=$folder/apt" -o "Dir::State::status=$folder/apt/status" -o "Dir::Cache=$folder/apt")
  "${apt[@]}" update
  "${apt[@]}" install -y --download-only --no-install-recommends python3.11 libstdc++6
  for package in "$folder"/apt/archives/*.deb; do dpkg-deb -x "$package" "$folder/root"; done

  # pip would judge PyTorch's requirements for the machine that it runs on, and fetch CUDA, so they are listed here.
  pip=(python -m pip install -q --no-compile --upgrade --target "$site" --only-binary :all: --python-version 3.11
    --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64)
  "${pip[@]}" --no-deps torch==2.10.0
  "${pip[@]}" attrs bytecode filelock fsspec hypothesis jinja2 llvmlite networkx numpy packaging platformdirs pluggy \
    pytest sympy typing_extensions
fi

# Thunder is pure Python, so the host's pip can install it.
sed 's/^-e //' requirements-dev.txt | xargs python -m pip install -q --no-compile --upgrade --no-deps --target "$site"

# The processor is that of AWS Graviton 2. With -0, sys.executable is this script, so that child processes work too.
cat >"$folder/bin/python" <<END
#!/bin/sh
export PYTHONHOME='$folder/root/usr'
exec qemu-aarch64 -cpu neoverse-n1 -L '$folder/root' -0 '$folder/bin/python' '$folder/root/usr/bin/python3.11' "\$@"
END
chmod +x "$folder/bin/python"
