#!/usr/bin/env bash
# Installs target/skysift.deb on this machine, tries it, upgrades it, and removes and purges it again. Needs root.
set -euo pipefail
cd "$(dirname "$0")/.."

package=$PWD/target/skysift.deb
results=/var/lib/skysift
enabled=/etc/systemd/system/multi-user.target.wants/skysift@example.service
export DEBIAN_FRONTEND=noninteractive

if [[ -e /usr/bin/skysift || -e /etc/skysift || -e $results ]] || getent passwd skysift >/dev/null; then
    echo "This machine has skysift, its settings, its results or its user, which this check would remove." >&2
    exit 1
fi
trap 'echo "Failed at line $LINENO: $BASH_COMMAND" >&2' ERR
trap '{ dpkg --purge skysift; rm -rf "$results" /etc/skysift; userdel skysift; } 2>/dev/null || true' EXIT

if hash lintian 2>/dev/null; then
    lintian --allow-root --fail-on error "$package"
else
    echo "Skipped: lintian is not installed." >&2
fi
apt-get install --yes --no-install-recommends "$package"
packaging/check-binary.sh /usr/bin/skysift video

# Slim systems leave man pages out, so they are looked for in the package.
for file in man/man1/skysift.1.gz man/man1/skysift-run.1.gz zsh/vendor-completions/_skysift \
    fish/vendor_completions.d/skysift.fish; do
    dpkg --listfiles skysift | grep -Fx "/usr/share/$file"
done
bash -c 'source /usr/share/bash-completion/completions/skysift && complete -p skysift'

# The service is sound, is not enabled, and its user can do its work.
systemd-analyze verify --recursive-errors=no skysift@example.service
[[ ! -L $enabled ]]
install -d -o skysift -g skysift "$results"
(
    cd "$results"
    runuser -u skysift -- /usr/bin/skysift simulate --quiet --output night --size 96x80 --frames 8
    runuser -u skysift -- /usr/bin/skysift run /etc/skysift/example.toml --input night/frames --output example
)

# An upgrade and a removal keep the settings; a purge keeps only the results.
echo '# Edited.' >>/etc/skysift/example.toml
systemctl enable skysift@example
dpkg --install "$package"
dpkg --remove skysift
[[ ! -e /usr/bin/skysift && $(tail -n 1 /etc/skysift/example.toml) == '# Edited.' ]]
dpkg --purge skysift
[[ ! -e /etc/skysift && ! -L $enabled && -s $results/example/tracks.csv ]]
