#!/usr/bin/env bash
# Unpack into .servers/ the servers that the tests need and the machine lacks. Nothing is installed.
set -uo pipefail
folder=$PWD/.servers
PATH=$PATH:$folder/usr/bin:$folder/conda/bin

unpack_etcd() (
    scratch=$(mktemp -d) && trap 'rm -rf "$scratch"' EXIT
    private=(-qq -o "Dir::State::lists=$scratch/lists" -o "Dir::Cache=$scratch" -o "APT::Sandbox::User=$(id -un)")
    mkdir -p "$scratch/lists/partial" "$folder" && cd "$scratch" &&
        apt-get "${private[@]}" update &&
        apt-get "${private[@]}" download etcd-server &&
        dpkg --extract etcd-server_*.deb "$folder"
)

unpack_minio() {
    conda=$(command -v micromamba || command -v mamba || command -v conda) &&
        "$conda" create --yes --quiet --prefix "$folder/conda" --channel conda-forge minio-server
}

command -v etcd >/dev/null || unpack_etcd || echo "there is no etcd, and apt-get could not fetch Debian's" >&2
command -v minio >/dev/null || unpack_minio || echo "there is no minio, and no conda to fetch conda-forge's" >&2
