#!/usr/bin/env bash
# Makes daemon/ and batch/ with the released binary, which is the argument. tests/cli/released.rs makes the same input.
# It works in /srv, so that the paths that the results hold are those of any station.
set -euo pipefail

skysift=$(realpath "$1")
here=$(realpath "$(dirname "$0")")
frames=("$here"/../night/frames/*.fits)
work=/srv/skysift-testdata
mkdir "$work"
trap 'rm -r "$work"' EXIT
cd "$work"
cp "$here/pipeline.toml" .

# copy_frames FOLDER COUNT: the test night in a loop, with the fixed times by which skysift knows its files again.
copy_frames() {
    mkdir -p "$1"
    for ((index = 0; index < $2; index++)); do
        cp "${frames[index % ${#frames[@]}]}" "$(printf '%s/sky_%05d.fits' "$1" $index)"
    done
    touch --date=@1700000000 "$1"/*
}

# A daemon knows its input by its absolute path, and this one can be had in any folder.
copy_frames camera 10
"$skysift" daemon pipeline.toml --device cpu --input /proc/self/cwd/camera --output daemon &
until [[ -f daemon/frames.csv && $(wc -l <daemon/frames.csv) -eq 11 ]]; do sleep 0.1; done
kill -TERM $!
wait $!

# The first batch finishes one sequence. The second is stopped in the larger of two new ones.
batch=("$skysift" batch satellites --set whiten.history=4 --device cpu --jobs 1 --input archive --output batch)
copy_frames archive/finished 12
"${batch[@]}"
copy_frames archive/stopped 120
copy_frames archive/waiting 12
"${batch[@]}" --set output.checkpoint_every=0.01 &
until compgen -G 'batch/.skysift-batch/work/*/results/skysift.checkpoint'; do :; done
kill -TERM $!
wait $! || [[ $? -eq 130 ]]

find daemon batch -name skysift.checkpoint.previous -delete
cp -r daemon batch "$here"
