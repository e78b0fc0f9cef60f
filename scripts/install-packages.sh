#!/usr/bin/env bash
# Installs Debian packages if it may, and otherwise says how to.
set -euo pipefail

if [[ $EUID -ne 0 ]] || ! command -v apt-get >/dev/null; then
    echo "Install these first: $*. On Debian or Ubuntu, run 'sudo apt-get install $*'." >&2
    exit 1
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@"
