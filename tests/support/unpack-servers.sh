#!/usr/bin/env bash
# Unpack into .servers/ the servers that the tests need and the machine lacks. Nothing is installed.
set -euo pipefail
folder=$PWD/.servers
command -v etcd >/dev/null || [ -x "$folder/usr/bin/etcd" ] && exit 0
command -v apt-get >/dev/null || { echo "there is no etcd, and no apt-get to fetch it with" >&2; exit 1; }

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$scratch/lists/partial"
private=(-qq -o "Dir::State::lists=$scratch/lists" -o "Dir::Cache=$scratch" -o "APT::Sandbox::User=$(id -un)")
cd "$scratch"
apt-get "${private[@]}" update
apt-get "${private[@]}" download etcd-server
dpkg --extract etcd-server_*.deb "$folder"
