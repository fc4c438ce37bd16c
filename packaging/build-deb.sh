#!/usr/bin/env bash
# Builds target/skysift.deb for this machine's release of Debian or Ubuntu.
# With an argument, it packs that binary and compiles nothing.
set -euo pipefail
binary=${1:+$(realpath "$1")}
cd "$(dirname "$0")/.."
umask 022

if ! hash dpkg-shlibdeps 2>/dev/null; then
    echo "A Debian package needs Debian's tools: apt install dpkg-dev" >&2
    exit 1
fi
if [[ -z $binary ]]; then
    scripts/install-ffmpeg.sh
    cargo build --release --locked --features video --target-dir target
    binary=$PWD/target/release/skysift
fi

# dpkg's tools look for debian/ in the working folder, and for the package's files in debian/skysift.
work=$PWD/target/deb
root=$work/debian/skysift
docs=$root/usr/share/doc/skysift
# Prints one field of the last commit or, outside a clone, the second argument.
of_last_commit() { git log -1 --format="$1" 2>/dev/null || echo "$2"; }
maintainer="${DEBFULLNAME:-$(of_last_commit %an "$(id -un)")} <${DEBEMAIL:-$(of_last_commit %ae "$(id -un)@localhost")}>"
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(of_last_commit %ct "$(date +%s)")}
export SOURCE_DATE_EPOCH

# Writes standard input to a file of the package, with the mode 644 or the one given.
put() { install -D -m "${2:-644}" /dev/stdin "$root/$1"; }

pack_command() {
    install -D --strip "$binary" "$root/usr/bin/skysift"
    "$binary" completions bash | put usr/share/bash-completion/completions/skysift
    "$binary" completions zsh | put usr/share/zsh/vendor-completions/_skysift
    "$binary" completions fish | put usr/share/fish/vendor_completions.d/skysift.fish
    "$binary" manual --output "$root/usr/share/man/man1"
    gzip -9n "$root"/usr/share/man/man1/*
}

pack_service() {
    local units
    units=$(pkg-config --variable=systemdsystemunitdir systemd 2>/dev/null || echo /usr/lib/systemd/system)
    # A bare name would find a copy in /usr/local first.
    sed -E 's|^(Exec\w+)=skysift |\1=/usr/bin/skysift |' systemd/skysift@.service | put "$units/skysift@.service"
    put usr/lib/sysusers.d/skysift.conf <systemd/skysift.sysusers
    put etc/skysift/example.toml <pipelines/station.toml
    put etc/skysift/example.env 600 <systemd/example.env
}

pack_documents() {
    local version
    version=$("$binary" --version | cut -d ' ' -f 2 | tr - '~')
    mkdir -p "$docs"
    cp -r --no-preserve=mode README.md CHANGELOG.md docs pipelines "$docs"
    printf 'skysift (%s) unstable; urgency=medium\n\n  * Release %s.\n\n -- %s  %s\n' \
        "$version" "$version" "$maintainer" "$(date -uR -d "@$SOURCE_DATE_EPOCH")" >"$work/debian/changelog"
    gzip -9n <"$work/debian/changelog" >"$docs/changelog.gz"
    {
        echo "skysift is under the MIT licence below or, at your option, under"
        echo "/usr/share/common-licenses/Apache-2.0."
        echo
        cat LICENSE-MIT
        echo
        cat LICENSE-STARS
        printf '\nThe binary is built from these Rust crates, each under its own licence:\n\n'
        cargo tree --locked --features video --edges normal,no-proc-macro --prefix none --format '{p}: {l}' |
            sed -e 1d -e 's/ (\*)$//' | LC_ALL=C sort -u
    } >"$docs/copyright"
    put usr/share/lintian/overrides/skysift <packaging/debian/lintian-overrides
}

pack_control_files() (
    install -D -t "$root/DEBIAN" packaging/debian/{postinst,prerm,postrm}
    { echo "Maintainer: $maintainer" && cat packaging/debian/control; } >"$work/debian/control"
    cd "$root"
    find etc -type f -printf '/%p\n' | sort >DEBIAN/conffiles
    find . -type f ! -path './DEBIAN/*' ! -path './etc/*' -printf '%P\0' | sort -z | xargs -0 md5sum >DEBIAN/md5sums
    cd "$work"
    dpkg-shlibdeps "$root/usr/bin/skysift"
    dpkg-gencontrol -P"$root"
)

rm -rf "$work"
pack_command
pack_service
pack_documents
pack_control_files
dpkg-deb --root-owner-group --build "$root" target/skysift.deb
