# ./dev build: the kinds of build, each in a folder of its own.

JOBS=${LAYERTAP_JOBS:-$(env -u OMP_NUM_THREADS nproc)}

# Most objects of an emulated build are those of a plain or sanitized one, but for their folder.
# So are those of another checkout.
export CCACHE_NOHASHDIR=1 CCACHE_BASEDIR=$PWD

declare -A KIND_OPTIONS=(
    [plain]=""
    [sanitized]="-DLAYERTAP_SANITIZE=address,undefined -DLAYERTAP_CUDA=OFF"
    [threads]="-DLAYERTAP_SANITIZE=thread -DLAYERTAP_CUDA=OFF"
    [emulated]="-DLAYERTAP_EMULATE_CUDA=ON"
    ["emulated-sanitized"]="-DLAYERTAP_EMULATE_CUDA=ON -DLAYERTAP_SANITIZE=address,undefined"
    [fuzz]="-DLAYERTAP_SANITIZE=address,undefined -DLAYERTAP_CUDA=OFF -DLAYERTAP_FUZZ=ON
            -DCMAKE_C_COMPILER=clang -DCMAKE_BUILD_TYPE=Debug"
)

is_kind() { [[ -n ${1:-} && -v KIND_OPTIONS[$1] ]]; }

folder_of() {
    if [[ $1 == plain ]]; then echo build; else echo "build-$1"; fi
}

has_cuda_toolkit() { has nvcc || [[ -x /usr/local/cuda/bin/nvcc ]]; }

has_criterion() { cc -E -include criterion/criterion.h -x c /dev/null &>/dev/null; }

# NVIDIA's own package of CUTLASS, which is headers alone. engine/cuda/CMakeLists.txt looks there.
need_cutlass() { need_wheels cutlass nvidia-cutlass==4.2.0.0; }

# nvcc from 12.8 until 13.2 Update 2 can miscompile divergent code. In place of such a 13.x, this
# fetches NVIDIA's fixed one, and gives the CMake options that use it with the toolkit's cuBLAS.
fixed_nvcc_options() {
    local fixed=13.2.86 nvcc version toolkit own=$PWD/.tools/nvcc/nvidia/cu13
    nvcc=$(command -v nvcc || echo /usr/local/cuda/bin/nvcc)
    version=$("$nvcc" --version | sed -n 's/.*, V//p')
    toolkit=$(dirname "$(dirname "$(realpath "$nvcc")")")
    [[ -z ${CUDACXX:-} && $version == 13.* && -f $toolkit/include/cublas_v2.h ]] || return 0
    printf '%s\n' "$fixed" "$version" | sort -VC && return
    need_wheels nvcc nvidia-{cuda-{nvcc,crt,runtime,cccl},nvvm}==$fixed
    ln -sfn lib "$own/lib64"
    ln -sf libcudart.so.13 "$own/lib/libcudart.so"
    cp --remove-destination "$toolkit"/include/cublas*.h "$own/include" # A link would bring its neighbours.
    echo "-DCMAKE_CUDA_COMPILER=$own/bin/nvcc"
    echo "-DCUDA_cublas_LIBRARY=$toolkit/lib64/libcublas.so"
    echo "-DCUDA_cublasLt_LIBRARY=$toolkit/lib64/libcublasLt.so"
}

# configure KIND: the suites are part of the build when Criterion is installed.
configure() {
    local folder options compiler groups=(build) tests=OFF
    folder=$(folder_of "$1")
    read -ra options <<<"${KIND_OPTIONS[$1]//$'\n'/ }"
    if [[ $1 == emulated* ]] || has_cuda_toolkit; then groups+=(cuda); fi
    [[ $1 != fuzz ]] || groups+=(test fuzz)
    need "${groups[@]}"
    if [[ $1 == plain || $1 == emulated* ]] && has_cuda_toolkit; then need_cutlass; fi
    if [[ $1 == plain && ! -f $folder/CMakeCache.txt ]] && has_cuda_toolkit; then
        compiler=$(fixed_nvcc_options) || exit
        [[ -z $compiler ]] || mapfile -t -O ${#options[@]} options <<<"$compiler"
    fi
    # Always given, so that a build for packages never keeps the short list of a run of CI.
    options+=(-DLAYERTAP_CUDA_ARCHITECTURES="${LAYERTAP_CUDA_ARCHITECTURES:-}")
    if has_criterion; then tests=ON; fi
    if has ccache; then options+=(-DCMAKE_{C,CXX,CUDA}_COMPILER_LAUNCHER=ccache); fi
    [[ -f $folder/CMakeCache.txt ]] || options+=(-G Ninja)
    quietly cmake -S . -B "$folder" -DLAYERTAP_TESTS=$tests "${options[@]}" ||
        die "CMake could not configure $folder/; if it was made elsewhere, remove it"
}

dev_build() {
    local kind=plain
    if is_kind "${1:-}"; then
        kind=$1
        shift
    fi
    configure "$kind"
    cmake --build "$(folder_of "$kind")" --parallel "$JOBS" --target "${@:-all}"
}

dev_cutlass() {
    need_cutlass
    echo "$PWD/.tools/cutlass/cutlass_library/source/include"
}

# Builds targets of the plain build, showing progress on a terminal and otherwise only errors.
build_briefly() {
    configure plain
    local build=(cmake --build build --parallel "$JOBS" --target "$@")
    if [[ -t 1 ]]; then "${build[@]}"; else quietly "${build[@]}"; fi
}

dev_demo() {
    say "Building layertap"
    build_briefly layertap-server layertap
    exec .dev/demo.sh build
}
