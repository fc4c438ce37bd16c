#!/usr/bin/env bash
# Installs what `--features video` needs to build, if it is missing: FFmpeg's libraries, pkg-config and libclang.
# With --for-tests, also the ffmpeg command, with which the tests make their videos.
set -euo pipefail
shopt -s nullglob

for_tests=$([[ ${1:-} == --for-tests ]] && echo yes || true)

has() { command -v "$1" >/dev/null; }

has_libclang() {
    local found=(/usr/lib{,64}/libclang.so* /usr/lib/llvm*/lib/libclang.so*)
    # On macOS it comes with the C compiler.
    [[ -n ${LIBCLANG_PATH:-} || $OSTYPE == darwin* || ${#found[@]} -gt 0 ]]
}

has_libraries() {
    [[ -n ${FFMPEG_DIR:-} ]] || pkg-config --exists libavcodec libavdevice libavformat libavutil 2>/dev/null
}

as_root() {
    if [[ $EUID -eq 0 ]]; then "$@"; else sudo "$@"; fi
}

install_packages() {
    if has apt-get; then
        # One unreachable source fails the update, though the others may have all that is needed.
        as_root apt-get update || true
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
            libavcodec-dev libavdevice-dev libavformat-dev libavutil-dev libclang-dev pkg-config ${for_tests:+ffmpeg}
    elif has dnf; then
        as_root dnf install --assumeyes 'pkgconfig(libavcodec)' 'pkgconfig(libavformat)' 'pkgconfig(libavutil)' \
            'pkgconfig(libavdevice)' clang-devel pkgconf-pkg-config ${for_tests:+/usr/bin/ffmpeg}
    elif has pacman; then
        as_root pacman --sync --needed --noconfirm ffmpeg clang pkgconf
    elif has brew; then
        brew install ffmpeg pkgconf
    else
        return 1
    fi
}

if has_libraries && has_libclang && { [[ -z $for_tests ]] || has ffmpeg; }; then
    exit 0
fi
echo "Installing FFmpeg, which skysift needs for video." >&2
if ! install_packages; then
    echo "Can't install FFmpeg. Install pkg-config, libclang and the development files of libavcodec," \
        "libavdevice, libavformat and libavutil${for_tests:+, and the ffmpeg command}. Or go without video: make demo FEATURES=" >&2
    exit 1
fi
