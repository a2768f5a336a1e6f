# The images, built and run by buildah, and the Compose files. Neither needs a container engine.
# shellcheck disable=SC2154

# build_image TARGET ROOT: makes localhost/layertap, with the folder ROOT as every base if it is
# named. Sets `buildah`.
build_image() {
    need image
    export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=${STORAGE_DRIVER:-vfs}
    buildah=(buildah --root "$scratch/storage" --runroot "$scratch/run")
    local bases=() name
    if [[ -n $2 ]]; then
        name=$("${buildah[@]}" from scratch)
        quietly "${buildah[@]}" add "$name" "$2" /
        quietly "${buildah[@]}" commit --rm "$name" localhost/base
        bases=(--build-arg={BASE,CUDA_BUILD_BASE,CUDA_BASE}"=localhost/base")
    fi
    # The other format has no place for a health check.
    quietly "${buildah[@]}" build --format docker --target "$1" "${bases[@]}" \
        --build-arg CMAKE_BUILD_PARALLEL_LEVEL="${LAYERTAP_JOBS:-}" \
        --build-arg CMAKE_OPTIONS="${IMAGE_CMAKE_OPTIONS:-}" -t localhost/layertap .
    expect "the image has a health check" '[CMD layertap-server --health-check]' \
        "${buildah[@]}" inspect --format '{{.Docker.Config.Healthcheck.Test}}' localhost/layertap
}

check_image() {
    local buildah name port
    build_image cpu "${IMAGE_ROOT:-}"
    name=$("${buildah[@]}" from localhost/layertap) port=$(free_port)
    echo "$TOKEN" >"$scratch/tokens"
    local run=("${buildah[@]}" run -v "$scratch/tokens:/run/secrets/tokens:ro"
        --env "LAYERTAP_LISTEN=127.0.0.1:$port" --env LAYERTAP_TOKEN_FILE=/run/secrets/tokens "$name")
    expect "it is not root's" "uid=10001" "${run[@]}" id
    expect "its cache can be written" "" "${run[@]}" touch /var/cache/layertap/file
    expect "it has no compiler" "" fails "${run[@]}" sh -c 'command -v cc'
    expect "it is unhealthy with no server" "no answer" fails "${run[@]}" layertap-server --health-check
    # The server ends when this shell does, and with it the pipe.
    exec 3> >("${run[@]}" layertap-server --model /usr/local/share/layertap/toy --exit-with-stdin \
        &>"$scratch/server.log")
    await "${run[@]}" layertap-server --health-check
    expect "it serves" "$ANSWER" "${run[@]}" layertap generate -s "127.0.0.1:$port" \
        --token-file /run/secrets/tokens "$PROMPT" -n 5
    expect "it wants the token" "token" fails "${run[@]}" layertap describe -s "127.0.0.1:$port"
    exec 3>&-
    await grep -q stopped "$scratch/server.log"

    expect "it downloads and runs GPT-2" Paris "${buildah[@]}" run "$name" \
        layertap generate -m "$GPT2" "$EIFFEL" -n 1
}

check_cuda-image() {
    local buildah run stub
    build_image cuda "${CUDA_IMAGE_ROOT:-}"
    run=("$("${buildah[@]}" from localhost/layertap)" layertap-server --model /usr/local/share/layertap/toy)
    expect "it will not serve on the CPU" "no NVIDIA driver" fails "${buildah[@]}" run "${run[@]}"
    if stub=$(stub_driver); then
        expect "it loads its CUDA module" "stub library" fails "${buildah[@]}" run \
            -v "$stub:/usr/lib/libcuda.so.1:ro" "${run[@]}"
    fi
}

check_compose() {
    need_conda docker-compose docker-compose
    local compose=(docker-compose -f deploy/compose/compose.yaml)
    expect "the Compose file is valid" "target: cpu" "${compose[@]}" config
    expect "so is the GPU's" "driver: nvidia" "${compose[@]}" -f deploy/compose/cuda.yaml config
}
