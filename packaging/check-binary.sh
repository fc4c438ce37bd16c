#!/usr/bin/env bash
# Checks that an installed binary runs the demo and every built-in pipeline, in an empty folder.
# With a second argument `video`, also that it writes a movie and reads it.
set -euo pipefail
skysift=$(realpath "$1")
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

"$skysift" demo --quiet | tee demo.txt
grep -Eq '^Found ([1-9][0-9]*) of \1 movers' demo.txt

"$skysift" simulate --quiet --output night --size 96x80 --frames 12 --movers 1 --snr 20 --speed 2
for pipeline in $("$skysift" init --list); do
    echo "Running $pipeline."
    "$skysift" run "$pipeline" --quiet --input night/frames --output "$pipeline" | grep -F '(12 ok)'
done
[[ $(wc -l <satellites/tracks.csv) -eq 2 ]]

if [[ ${2:-} == *video* ]]; then
    printf '[[stage]]\ntype = "shift"\n[[sink]]\ntype = "video"\n' >movie.toml
    "$skysift" run movie.toml --quiet --input night/frames --output movie >/dev/null
    "$skysift" inspect --json movie/movie.mp4 | grep -E '"frames": ?12\b'
fi
