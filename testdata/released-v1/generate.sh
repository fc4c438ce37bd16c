#!/usr/bin/env bash
# Makes daemon/ and batch/ with the released binary, which is the argument. tests/cli/released.rs makes the same input.
set -euo pipefail

# Results hold their input's real path, so this script and the test each mount a private folder on /srv.
[[ -n ${IN_NAMESPACE:-} ]] || IN_NAMESPACE=1 exec unshare --map-root-user --mount "$0" "$@"

skysift=$(realpath "$1")
here=$(realpath "$(dirname "$0")")
frames=("$here"/../night/frames/*.fits)
mount --types tmpfs tmpfs /srv
cd /srv
cp "$here/pipeline.toml" .

# copy_frames FOLDER COUNT: the test night in a loop, with the fixed times by which skysift knows its files again.
copy_frames() {
    mkdir -p "$1"
    for ((index = 0; index < $2; index++)); do
        cp "${frames[index % ${#frames[@]}]}" "$(printf '%s/sky_%05d.fits' "$1" $index)"
    done
    touch --date=@1700000000 "$1"/*
}

copy_frames camera 10
"$skysift" daemon pipeline.toml --device cpu --input camera --output daemon &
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
