#!/usr/bin/env bash
# The tests and the benchmark start a redis-server of their own, so one must be on PATH.
set -euo pipefail

if command -v redis-server >/dev/null; then
    exit 0
fi
if [[ $EUID -eq 0 ]] && command -v apt-get >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends redis-server
    exit 0
fi
echo "redis-server is needed: run 'sudo apt-get install redis-server' or 'brew install redis'." >&2
exit 1
