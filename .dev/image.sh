#!/usr/bin/env bash
# The steps that the Dockerfile's CPU and CUDA images share.
#   image.sh stage CMAKE_OPTION...   in the build image: installs layertap into /staged
#   image.sh finish                  in the final one, once /staged is /usr/local
set -euo pipefail
here=$(dirname "$0")

install_packages() {
    apt-get -qq update
    DEBIAN_FRONTEND=noninteractive xargs apt-get -qq install -y --no-install-recommends >/dev/null
    apt-get clean
    rm -rf /var/lib/apt/lists/*
}

# The packages that own the files which these programs load. Their names differ by release. Asking
# by a library's name would also find the copies that NVIDIA's tools bring, and install those.
# dpkg may know a file under /lib or under /usr/lib, and also reports diversions.
runtime_packages() {
    local file
    echo ca-certificates
    for file in $(ldd "$@" | awk '$2 == "=>" { print $3 }' | xargs realpath | sort -u); do
        dpkg -S "$file" 2>/dev/null || dpkg -S "${file#/usr}" || exit
    done | grep -v '^diversion ' | cut -d: -f1 | sort -u
}

case $1 in
stage)
    "$here/../dev" packages build | install_packages
    [[ " $* " == *" -DLAYERTAP_CUDA=OFF "* ]] || "$here/../dev" cutlass
    cmake -S "$here/.." -B /build -G Ninja -DLAYERTAP_TESTS=OFF -DLAYERTAP_WERROR=OFF "${@:2}"
    cmake --build /build --target releasable all
    cmake --install /build --prefix /staged --strip
    runtime_packages /staged/bin/* >/staged/share/layertap/packages
    cp "$0" /staged/share/layertap/
    ;;
finish)
    install_packages <"$here/packages"
    ldconfig
    useradd --uid 10001 --user-group --home-dir /var/cache/layertap --shell /bin/false layertap
    install -d -o layertap -g layertap /var/cache/layertap
    rm "$here/packages" "$0"
    ;;
esac
