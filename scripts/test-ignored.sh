#!/usr/bin/env bash
# Runs the tests that `cargo test` leaves out. They are chosen by the reason in `#[ignore = "..."]` and never
# by name, so a renamed test still runs. An unknown reason fails.
#
#   test-ignored.sh '' CARGO_FLAGS...        Runs those whose needs this machine meets, and lists the rest as skipped.
#                                            With SKYSIFT_REQUIRE_TOOLS=1, a missing tool fails.
#   test-ignored.sh REASON CARGO_FLAGS...    Runs those whose reason starts so, and fails if there is none.
set -euo pipefail
cd "$(dirname "$0")/.."

wanted=$1
shift
cargo_test=(cargo test --tests "$@" --)
# `make ptx` installs NVRTC there.
nvrtc=("$PWD"/target/venv/lib/python*/site-packages/nvidia/cuda_nvrtc/lib)
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${nvrtc[0]}

fail() {
    echo "error: $1" >&2
    exit 1
}

# Runs a check for the tool that the reason $1 names.
has_tool() {
    "${@:2}" >/dev/null 2>&1 && return
    [[ -z ${SKYSIFT_REQUIRE_TOOLS:-} ]] || fail "a test $1, which this machine lacks"
    false
}

has_astrometry_net() {
    command -v solve-field && compgen -G '/usr/share/astrometry/index-tycho2-15*'
}

should_run() {
    if [[ -n $wanted ]]; then
        [[ $1 == "$wanted"* && ($1 != *SKYSIFT_REAL_DATA || -n ${SKYSIFT_REAL_DATA:-}) ]]
        return
    fi
    case $1 in
    # Each of these has a target of its own in the Makefile.
    "needs a GPU" | "needs a GPU and SKYSIFT_REAL_DATA" | "needs Slurm"* | "needs ccsds-ndm-py"* | "takes minutes"*) false ;;
    "needs SKYSIFT_REAL_DATA") [[ -n ${SKYSIFT_REAL_DATA:-} ]] ;;
    "needs chromium" | "needs fitsverify" | "needs systemd-analyze") has_tool "$1" command -v "${1#needs }" ;;
    "needs mediamtx") PATH=$PATH:target/mediamtx/bin has_tool "$1" command -v mediamtx ;;
    "needs NVRTC") has_tool "$1" test -d "${nvrtc[0]}" ;;
    "needs a mount namespace") has_tool "$1" unshare --map-root-user --mount true ;;
    "needs astrometry.net"*) has_tool "$1" has_astrometry_net ;;
    *) fail "a test is ignored for a reason that $0 does not know: '$1'" ;;
    esac
}

# A listing has no reasons. They are printed when the tests are named but not allowed to run.
listing=$("${cargo_test[@]}" --ignored --list)
mapfile -t names < <(sed -n 's/: test$//p' <<<"$listing")
reasons=$("${cargo_test[@]}" --exact "${names[@]}" 2>/dev/null | sed -nE 's/^test (\S+) .*\.\.\. ignored,? ?/\1 /p')
[[ $(wc -l <<<"$reasons") -eq ${#names[@]} ]] || fail "can't read why each test is ignored"

chosen=()
skipped=()
while read -r name reason; do
    if should_run "$reason"; then
        chosen+=("$name")
    elif [[ $reason == "$wanted"* ]]; then
        skipped+=("skipped: $reason")
    fi
done <<<"$reasons"

if [[ ${#chosen[@]} -gt 0 ]]; then
    "${cargo_test[@]}" --ignored --exact "${chosen[@]}"
elif [[ -n $wanted ]]; then
    fail "no test is ignored for the reason '$wanted'"
fi
[[ ${#skipped[@]} -eq 0 ]] || printf '%s\n' "${skipped[@]}" | sort | uniq -c
