# GCC and Clang, each against the system's gRPC and conda-forge's newest, with warnings as errors.
# shellcheck disable=SC2154

# expect_serves COMPILER CMAKE_OPTION...: over mutual TLS, which is where gRPC's versions differ.
expect_serves() {
    local build address grpc
    build=$(mktemp -d -p "$scratch") address=127.0.0.1:$(free_port)
    quietly cmake -S . -B "$build" -G Ninja -DCMAKE_C_COMPILER="$1" -DCMAKE_BUILD_TYPE=None \
        -DLAYERTAP_CUDA=OFF -DLAYERTAP_TESTS=OFF "${@:2}"
    quietly cmake --build "$build" ${LAYERTAP_JOBS:+--parallel "$LAYERTAP_JOBS"}
    grpc=$(ldd "$build/layertap-server" | awk '/libgrpc\.so/ { print $1 }')

    local identity=(--tls-cert "$scratch/cert.pem" --tls-key "$scratch/key.pem")
    local server=("$build/layertap-server" --listen "$address" "${identity[@]}"
        --tls-client-ca "$scratch/cert.pem")
    background server "${server[@]}" --model share/toy
    await "${server[@]}" --health-check
    expect "built by $1 against $grpc, it serves" "$ANSWER" "$build/layertap" generate -s "$address" \
        "${identity[@]}" --tls-ca "$scratch/cert.pem" "$PROMPT" -n 5
}

check_compilers() {
    local compiler newest
    need build test fuzz
    quietly openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=layertap \
        -addext subjectAltName=IP:127.0.0.1 -keyout "$scratch/key.pem" -out "$scratch/cert.pem"
    # deploy/conda gets an older one, to match the protobuf that conda-forge's protobuf-c needs.
    quietly micromamba create -y -p "$scratch/grpc" -c conda-forge libgrpc
    say "  conda-forge's newest is $(basename "$scratch"/grpc/conda-meta/libgrpc-*.json .json)"
    newest=(-DCMAKE_PREFIX_PATH="$scratch/grpc" -DPROTOC=/usr/bin/protoc
        -DPROTOBUF_PROTO_DIR=/usr/include)
    for compiler in gcc clang; do
        expect_serves $compiler
        expect_serves $compiler "${newest[@]}"
    done
}
