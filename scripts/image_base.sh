#!/usr/bin/env bash
# Give the test of the image a Buildah store of its own, with the Dockerfile's base image in it.
#
# With --pull, that is the real base. Without, it is a stand-in for machines that reach no image
# registry: the same Debian release with Debian's Python. That needs debootstrap, and root.
set -euo pipefail
cd "$(dirname "$0")/.."
base=$(awk '$1 == "FROM" { print $2; exit }' Dockerfile)
store=$PWD/.tools/containers
export CONTAINERS_STORAGE_CONF=$store/storage.conf

mkdir -p "$store"
printf '[storage]\ndriver = "vfs"\ngraphroot = "%s"\nrunroot = "%s"\n' "$store/graph" "$store/run" \
    > "$CONTAINERS_STORAGE_CONF"

if [ "${1:-}" = --pull ]; then
    exec buildah pull --quiet "$base"
fi
if buildah inspect --type image "$base" > /dev/null 2>&1; then
    exit
fi

container=$(buildah from scratch)
trap 'buildah rm "$container" > /dev/null' EXIT
root=$(buildah mount "$container")
debootstrap --variant=minbase --include=python3,python3-venv,python-is-python3,ca-certificates \
    "${base##*-}" "$root" > "$store/debootstrap.log" || { tail "$store/debootstrap.log"; exit 1; }
# Each stage of a build copies the whole base.
rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/usr/share/{doc,locale,man}
# The build must trust what this machine trusts, as it may install through a proxy.
cp /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/"
buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin "$container"
buildah commit --quiet --format docker "$container" "$base"
