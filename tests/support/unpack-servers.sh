#!/usr/bin/env bash
# Unpack into .servers/ those of the named servers that the machine lacks. Nothing is installed.
set -uo pipefail
folder=$PWD/.servers

from_debian() (
    scratch=$(mktemp -d) && trap 'rm -rf "$scratch"' EXIT
    private=(-qq -o "Dir::State::lists=$scratch/lists" -o "Dir::Cache=$scratch" -o "APT::Sandbox::User=$(id -un)")
    mkdir -p "$scratch/lists/partial" "$folder" && cd "$scratch" &&
        apt-get "${private[@]}" update &&
        apt-get "${private[@]}" download "$1" &&
        dpkg --extract "$1"_*.deb "$folder"
)

from_conda_forge() {
    conda=$(command -v micromamba || command -v mamba || command -v conda) &&
        "$conda" create --yes --quiet --prefix "$folder/$1" --channel conda-forge "${@:2}"
}

for server in "$@"; do
    command -v "$server" >/dev/null || compgen -G "$folder/*/*bin/$server" >/dev/null || case $server in
        etcd) from_debian etcd-server ;;
        prometheus) from_debian prometheus ;;
        minio) from_conda_forge minio minio-server ;;
        kube-apiserver) from_conda_forge kubernetes kubernetes-server kubernetes-client docker-compose ;;
    esac || echo "there is no $server, and it could not be fetched" >&2
done
