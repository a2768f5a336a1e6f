# ./dev package: the plain build as a .deb and as a tarball, and a build of its own as a wheel, in
# build/packages.

# deploy/wheel/make.py reaches into auditwheel, so its version matters.
WHEEL_TOOLS=(auditwheel==6.8.2 patchelf==0.19.3.0 scikit-build-core==1.2.1)

# stage_files FOLDER: what the .deb and the tarball both hold.
stage_files() {
    quietly cmake --install build --prefix "$1" --strip
    mkdir -p "$1/share/doc/layertap"
    # The manual, and the files that it links to.
    cp -r --parents README.md CHANGELOG.md CONTRIBUTING.md docs deploy/nginx.conf proto/layertap/v1/trace.proto \
        client/include/layertap.h "$1/share/doc/layertap"
}

# The CUDA module's libraries are left out: it is loaded only where there is a card, and NVIDIA's
# come under many names.
deb_dependencies() (
    cd "$1" || exit
    mkdir debian
    touch debian/control
    quietly dpkg-shlibdeps -Tdebian/found usr/bin/* usr/lib/liblayertap.so.*.* || exit
    sed -n 's/^shlibs:Depends=//p' debian/found
    rm -r debian
)

# make_deb SCRATCH VERSION
make_deb() {
    local root=$1/deb architecture depends
    architecture=$(dpkg --print-architecture)
    stage_files "$root/usr"
    gzip -9n "$root"/usr/share/man/man1/*
    install -D -m 644 -t "$root/lib/systemd/system" deploy/systemd/layertap.service
    install -D -m 644 -t "$root/etc/layertap" deploy/systemd/server.env
    depends=$(deb_dependencies "$root")
    cp -r deploy/debian "$root/DEBIAN"
    cat >"$root/DEBIAN/control" <<END
Package: layertap
Version: $2
Architecture: $architecture
Maintainer: ${DEBFULLNAME:-layertap} <${DEBEMAIL:-root@localhost}>
Installed-Size: $(du -sk --apparent-size "$root" | cut -f1)
Depends: ca-certificates, passwd, $depends
Section: science
Priority: optional
Description: capture and edit a language model's intermediate values over gRPC
 The server, the layertap command, and the C client library with its header.
END
    local file=build/packages/layertap_$2_$architecture.deb
    quietly dpkg-deb --root-owner-group --build "$root" "$file"
    echo "$file"
}

# The package that installed a file, which dpkg may know under /lib or under /usr/lib.
owner_of() {
    local file
    file=$(realpath "$1")
    { dpkg-query -S "$file" 2>/dev/null || dpkg-query -S "${file#/usr}"; } | cut -d: -f1
}

# bundle_libraries TOP: copies in all that the programs load, with each one's licence. glibc has a
# folder of its own, which a user's program that links the client library must not see.
bundle_libraries() {
    local libraries=$1/lib/layertap licences=$1/share/doc/layertap/licences
    local name path owner glibc
    mkdir -p "$libraries/glibc/locale" "$licences"
    while read -r name path; do
        owner=$(owner_of "$path") || die "no package owns $path; unset LD_LIBRARY_PATH"
        cp "/usr/share/doc/$owner/copyright" "$licences/$owner"
        if [[ $owner == libc6 ]]; then
            glibc=$(dirname "$path")
        else
            cp "$path" "$libraries/$name"
            # The linker, unlike the loader, finds a library's needs only by its own RPATH.
            patchelf --force-rpath --set-rpath "\$ORIGIN" "$libraries/$name"
        fi
    done < <(ldd "$1"/libexec/* | awk '$2 == "=>" { print $1, $3 }' | sort -u)
    cp -rL /usr/share/common-licenses "$licences"

    # The host's libraries, like NVIDIA's, name parts of glibc that our programs do not.
    cp "$glibc"/lib{c.so.6,m.so.6,dl.so.2,pthread.so.0,resolv.so.2,rt.so.1,util.so.1} \
        "$libraries/glibc"
    cp -r "$glibc/gconv" "$libraries/glibc"
    cp -r /usr/lib/locale/C.utf8 "$libraries/glibc/locale"
    cp "$(patchelf --print-interpreter "$1/libexec/layertap")" "$1/bin/layertap-ld.so"
    patchelf --force-rpath --set-rpath "\$ORIGIN/layertap" "$1"/lib/liblayertap.so.*.*
}

# make_tarball SCRATCH VERSION
make_tarball() {
    local name program
    name=layertap-$2-linux-$(uname -m)
    local top=$1/$name
    stage_files "$top"
    mv "$top/bin" "$top/libexec"
    for program in "$top"/libexec/*; do
        install -D deploy/tarball/launcher.sh "$top/bin/${program##*/}"
    done
    bundle_libraries "$top"
    tar -czf "build/packages/$name.tar.gz" --owner=0 --group=0 --sort=name -C "$1" "$name"
    echo "build/packages/$name.tar.gz"
}

# The wheel is built by conda-forge's compiler and libraries, which run on an old glibc.
make_wheel() {
    local prefix=$PWD/.tools/wheel recipe=deploy/conda/environment.yml wanted
    has micromamba || die "the wheel is built in a conda environment; put micromamba on the PATH"
    local inside=(micromamba run -p "$prefix")
    wanted="$prefix ${WHEEL_TOOLS[*]} $(<$recipe)"
    if [[ ! -f $prefix/holds || $(<"$prefix/holds") != "$wanted" ]]; then
        say "Installing into .tools/wheel: $recipe"
        rm -rf "$prefix" build-wheel
        quietly micromamba create -y -p "$prefix" -f $recipe
        quietly "${inside[@]}" python -m pip install "${WHEEL_TOOLS[@]}"
        echo "$wanted" >"$prefix/holds"
    fi
    if has ccache; then export CMAKE_{C,CUDA}_COMPILER_LAUNCHER=ccache; fi
    mkdir -p build/packages
    rm -f build/packages/*.whl
    CMAKE_BUILD_PARALLEL_LEVEL=$JOBS "${inside[@]}" python deploy/wheel/make.py build/packages >&2
    echo build/packages/*.whl
}

# make_from_plain_build FORMAT...
make_from_plain_build() {
    local format version scratch=$PWD/build/packages/staged
    has dpkg-query || die "a .deb or a tarball is made on Debian or Ubuntu; elsewhere, make the wheel"
    need package
    build_briefly releasable layertap-server layertap layertap_shared
    [[ -e build/layertap-cuda.so ]] || say "This build has no CUDA module, so it serves on CPUs only."
    version=$(build/layertap-server --version)
    rm -rf "$scratch"
    for format; do "make_$format" "$scratch" "${version##* }"; done
    rm -r "$scratch"
}

dev_package() {
    local format plain=()
    (($#)) || set -- deb tarball
    for format; do
        case $format in
        deb | tarball) plain+=("$format") ;;
        wheel) ;;
        *) die "there is no format '$format'; give wheel, deb or tarball" ;;
        esac
    done
    umask 022
    if ((${#plain[@]})); then make_from_plain_build "${plain[@]}"; fi
    if [[ " $* " == *" wheel "* ]]; then make_wheel; fi
}
