#!/usr/bin/env bash
# Runs the video tests against one of conda-forge's builds of FFmpeg, which micromamba installs under target/.
# Usage: test-ffmpeg.sh VERSION|newest [arguments of `cargo test`]
set -euo pipefail
cd "$(dirname "$0")/.."

version=${1:?name a version of FFmpeg, such as 4.4 or newest}
shift
prefix=$PWD/target/ffmpeg/$version
package=$([[ $version == newest ]] && echo ffmpeg || echo "ffmpeg=$version")

[[ -x $prefix/bin/ffmpeg ]] ||
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$package"
export PKG_CONFIG_PATH=$prefix/lib/pkgconfig
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-target/ffmpeg/build}
echo "Testing against libavformat $(pkg-config --modversion libavformat)." >&2

# Only the tests get these libraries, since the compiler and the linker need the system's own.
runner="target.'cfg(all())'.runner = ['env', 'LD_LIBRARY_PATH=$prefix/lib', 'PATH=$prefix/bin:$PATH']"
exec cargo test --locked --features video --config "$runner" --test video "$@"
