#!/usr/bin/env bash
# Installs mediamtx, the RTSP server that the tests of streams run, in target/mediamtx, unless it is on the PATH.
set -euo pipefail
cd "$(dirname "$0")/.."

prefix=$PWD/target/mediamtx
if command -v mediamtx >/dev/null || [[ -x $prefix/bin/mediamtx ]]; then
    exit 0
fi
for installer in micromamba mamba conda; do
    if command -v "$installer" >/dev/null; then
        echo "Installing mediamtx from conda-forge." >&2
        exec "$installer" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge 'mediamtx>=1.17,<2'
    fi
done
echo "Can't install mediamtx without micromamba or conda. Put it on the PATH:" \
    "https://github.com/bluenviron/mediamtx/releases" >&2
exit 1
