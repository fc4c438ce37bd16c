#!/usr/bin/env bash
# Checks that an installed binary runs the demo and every built-in pipeline, in an empty folder.
# The second argument is the features that it was built with.
set -euo pipefail
skysift=$(realpath "$1")
features=$2
pipelines=$(realpath "$(dirname "$0")/../pipelines")
folder=$(mktemp -d)
trap 'echo "$0 failed at line $LINENO: $BASH_COMMAND" >&2' ERR
trap 'rm -rf "$folder"' EXIT
cd "$folder"

"$skysift" demo --quiet | grep -E '^Found ([1-9][0-9]*) of \1 movers'

"$skysift" simulate --quiet --output night --size 128x112 --frames 12 --movers 1 --snr 20 --speed 2 >/dev/null
for file in "$pipelines"/*.toml; do
    name=$(basename "$file" .toml)
    "$skysift" init "$name" >/dev/null
    "$skysift" check --quiet "$name.toml" >/dev/null
    # The heading of a built-in pipeline runs it by its bare name.
    if grep -qF "skysift run $name " "$file"; then
        printf '%s: ' "$name"
        "$skysift" run "$name" --quiet --input night/frames --output "$name" | grep -F '(12 ok)'
    fi
done
[[ $(wc -l <satellites/tracks.csv) -eq 2 ]]

printf '[[stage]]\ntype = "shift"\n[[sink]]\ntype = "video"\n' >movie.toml
if [[ $features == *video* ]]; then
    "$skysift" run movie.toml --quiet --input night/frames --output movie >/dev/null
    "$skysift" inspect --json movie/movie.mp4 | grep -E '"frames": ?12\b'
else
    # A build without video must say how to get it.
    "$skysift" check movie.toml 2>refusal.txt && exit 1
    grep -F -- '--features video' refusal.txt
fi
