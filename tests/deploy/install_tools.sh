#!/usr/bin/env bash
# Puts the programs that test_tools.py runs into the folder $1, without needing root.
# Where a package manager is missing, so are those tests, and pytest's last lines name them.
set -euo pipefail
folder=$(realpath -m "$1")
if command -v micromamba > /dev/null; then
    micromamba create --yes --quiet --prefix "$folder" --channel conda-forge \
        etcd kubernetes-client kubernetes-server
fi
mkdir -p "$folder/bin"
# conda-forge's Prometheus comes without promtool.
if command -v apt-get > /dev/null && ! command -v promtool > /dev/null; then
    cd "$folder"
    mkdir -p lists/partial
    own=(-qq -o "Dir::State::Lists=$folder/lists" -o "Dir::Cache=$folder" -o "APT::Sandbox::User=$(id -un)")
    apt-get "${own[@]}" update
    apt-get "${own[@]}" download promtool 2> /dev/null || apt-get "${own[@]}" download prometheus
    dpkg-deb --fsys-tarfile prom*.deb | tar -x --strip-components=2 ./usr/bin/promtool
    rm -r lists prom*.deb
fi
