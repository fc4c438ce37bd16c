#!/usr/bin/env bash
# Installs skysift from its crate and from a git URL into a temporary folder, and tries both binaries.
# The argument is the features for the first. The second has none, so that both kinds of build are tried.
set -euo pipefail
cd "$(dirname "$0")/.."

# Always the same place, because cargo keeps a copy of each git URL that it has seen.
scratch=$PWD/target/install-check
rm -rf "$scratch"
trap 'rm -rf "$scratch"' EXIT

# The tests' dependencies are reused, and only skysift is compiled. Its own settings keep the result apart from
# other builds in target/, so that none of those can pass for it.
install_and_try() {
    local features=$1
    shift
    cargo install --locked --debug --features "$features" --target-dir target --root "$scratch/root" --force \
        --config profile.dev.package.skysift.opt-level=0 --config profile.dev.package.skysift.debug=false \
        --config profile.dev.package.skysift.incremental=false "$@"
    rm -rf "$scratch/source"
    packaging/check-binary.sh "$scratch/root/bin/skysift" "$features"
    rm -rf "$scratch/root"
}

cargo package --quiet --locked --no-verify --allow-dirty --target-dir "$scratch"
mkdir "$scratch/source"
# The files get today's date, or cargo would take an earlier check's build for up to date.
tar --extract --touch --strip-components 1 --file "$scratch"/package/skysift-*.crate --directory "$scratch/source"
install_and_try "${1-video}" --path "$scratch/source"

# A repository of the tracked files as they are now, since cargo can't fetch from a shallow clone.
git init --quiet "$scratch/source"
git ls-files -z | xargs -0 cp --parents --target-directory "$scratch/source"
git -C "$scratch/source" add --all
git -C "$scratch/source" -c user.name=check -c user.email=check@localhost commit --quiet --no-gpg-sign -m Snapshot
install_and_try "" --git "file://$scratch/source"
