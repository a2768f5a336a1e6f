# The .deb with its systemd unit, and the tarball, each in a bare root. It needs to be root.
# shellcheck disable=SC2016,SC2154

# new_root FOLDER ORIGINAL: a copy of the original, or if none is named a minimal Debian or Ubuntu
# of this machine's release.
new_root() {
    if [[ -n $2 ]]; then
        cp -a "$2" "$1"
    else
        need roots
        # shellcheck source=/dev/null
        (source /etc/os-release && quietly debootstrap --variant=minbase \
            ${UBUNTU_CODENAME:+--components=main,universe} "$VERSION_CODENAME" "$1")
    fi
    sed -n '/^```c$/,/^```$/{/```/!p}' docs/c-client.md >"$1/tmp/example.c"
}

# The mounts end with the command, which keeps the process's id.
ENTER=(unshare --mount sh -ec 'mount -t proc proc "$0/proc"; mount --rbind /dev "$0/dev"
    exec chroot "$0" /usr/bin/env -i -C /tmp PATH=/usr/sbin:/usr/bin:/sbin:/bin "$@"')

inside() { "${ENTER[@]}" "$root" "$@"; }
as_nobody() { inside setpriv --reuid=65534 --regid=65534 --clear-groups "$@"; }

install_inside() {
    quietly inside apt-get -qq update
    quietly inside DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends "$@"
}

# With the unit's command, user and settings, and these flags. Sets `server`.
start_unit() {
    background unit "${ENTER[@]}" "$root" sh -ac '. /etc/layertap/server.env
        eval "$(grep -E "^(ExecStart|User)=" /lib/systemd/system/layertap.service)"
        exec setpriv --reuid="$User" --regid="$User" --init-groups "$ExecStart" "$@"' \
        sh --listen unix:/tmp/socket "$@"
    server=$!
    await inside layertap-server --health-check --listen unix:/tmp/socket
}

stop_unit() {
    kill "$server"
    wait "$server" || die "the server did not stop cleanly: $(<"$scratch/unit.log")"
}

check_deb() {
    local root=$scratch/deb toy=/usr/share/layertap/toy server
    new_root "$root" "${DEB_ROOT:-}"
    cp "$1" "$root/tmp/layertap.deb"
    install_inside ./layertap.deb
    expect "the .deb generates" "$ANSWER" as_nobody layertap generate -m $toy "$PROMPT" -n 5

    install_inside systemd gcc libc6-dev pkgconf
    expect "systemd-analyze verifies the unit, with no warning" "" \
        inside sh -c 'said=$(systemd-analyze verify layertap.service 2>&1) && [ -z "$said" ] ||
            ! echo "$said"'
    start_unit --model $toy
    expect "its token is private" "" fails as_nobody cat /etc/layertap/tokens
    local generate=(inside layertap generate --server unix:/tmp/socket "$PROMPT" -n 5)
    expect "the service wants the token" "token" fails "${generate[@]}"
    expect "and takes it" "$ANSWER" "${generate[@]}" --token-file /etc/layertap/tokens
    stop_unit
    start_unit --model $toy --token-file=
    expect "a C program builds and runs" "layers.1.layer_output starts with" inside sh -c \
        'cc example.c $(pkg-config --cflags --libs layertap) && ./a.out unix:/tmp/socket fox'
    stop_unit
    quietly inside dpkg --purge layertap
    expect "it leaves nothing" "" fails inside ls -d /usr/share/layertap
    expect "nor its settings" "" fails inside ls -d /etc/layertap
}

check_tarball() {
    local root=$scratch/tarball top="/opt/my tools/layertap" stub
    new_root "$root" "${TARBALL_ROOT:-}"
    expect "the root has no gRPC" "" fails inside sh -c 'ldconfig -p | grep grpc'
    mkdir -p "$root$top"
    tar -xf "$1" -C "$root$top" --strip-components=1
    ln -s "$top/bin/layertap" "$root/usr/local/bin/linked"
    local model=(-m "$top/share/layertap/toy")
    expect "the tarball generates, where the host has $(inside getconf GNU_LIBC_VERSION)" "$ANSWER" \
        as_nobody /usr/local/bin/linked generate "${model[@]}" "$PROMPT" -n 5
    printf 'caf\351\n' >"$root/tmp/prompts.txt"
    expect "it converts an encoding" "café" as_nobody "$top/bin/layertap" generate "${model[@]}" \
        --prompts prompts.txt --encoding cp1252 -n 1

    if [[ -e build/layertap-cuda.so ]] && stub=$(stub_driver); then
        mkdir "$root/opt/cuda"
        cp "$stub" "$root/opt/cuda/libcuda.so.1"
        cp -L "${stub%/*}"/../libcublas{,Lt}.so.?? "$root/opt/cuda"
        expect "it loads its CUDA module" "stub library" \
            fails as_nobody env LD_LIBRARY_PATH=/opt/cuda "$top/bin/layertap-server" --self-test --device cuda
    fi
}

# Unlike the programs, the library runs on the host's glibc, so it is tried in the build's release.
check_tarball_library() {
    local root=$scratch/library top=/opt/layertap
    new_root "$root" "${DEB_ROOT:-}"
    mkdir "$root$top"
    tar -xf "$1" -C "$root$top" --strip-components=1
    install_inside gcc libc6-dev pkgconf
    background tarball "${ENTER[@]}" "$root" $top/bin/layertap-server \
        --model $top/share/layertap/toy --listen unix:/tmp/socket
    await inside $top/bin/layertap-server --health-check --listen unix:/tmp/socket
    expect "a C program builds and runs with its library" "layers.1.layer_output starts with" \
        inside PKG_CONFIG_PATH=$top/lib/pkgconfig LD_RUN_PATH=$top/lib sh -c \
        'cc example.c $(pkg-config --cflags --libs layertap) && ./a.out unix:/tmp/socket fox'
}

check_packages() {
    ((EUID == 0)) || die "making a root to install in needs root"
    local made
    made=$(./dev package | tail -n 2)
    check_deb "${made%$'\n'*}"
    check_tarball "${made#*$'\n'}"
    check_tarball_library "${made#*$'\n'}"
}
