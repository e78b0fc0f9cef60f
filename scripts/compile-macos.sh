#!/usr/bin/env bash
# Compiles and links the kernel for macOS, against the system headers that ziglang ships.
# The result is not run. Usage: compile-macos.sh PYTHON
set -euo pipefail
python=$1
cd "$(dirname "$0")/.."
mkdir -p build/macos
"$python" -m pip install --quiet ziglang
include=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
for processor in aarch64 x86_64; do
    zig=("$python" -m ziglang cc -target "$processor-macos" -shared -O3 -std=gnu11 -Wall -Werror)
    # Only the binding may have undefined symbols, which Python supplies.
    "${zig[@]}" src/ladle/_native/c/[!b]*.c src/ladle/_native/c/blocks.c -o "build/macos/core-$processor.so"
    "${zig[@]}" -undefined dynamic_lookup -DPy_LIMITED_API=0x030B0000 -I"$include" \
        src/ladle/_native/c/*.c -o "build/macos/kernel-$processor.so"
    echo "Built build/macos/kernel-$processor.so"
done
