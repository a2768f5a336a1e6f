# The CPU image, built and run by buildah, and the Compose files. Neither needs a container engine.
# shellcheck disable=SC2154

check_image() {
    need image
    export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=vfs
    local buildah=(buildah --root "$scratch/storage" --runroot "$scratch/run") base=() name port
    if [[ -n ${IMAGE_ROOT:-} ]]; then
        name=$("${buildah[@]}" from scratch)
        quietly "${buildah[@]}" add "$name" "$IMAGE_ROOT" /
        quietly "${buildah[@]}" commit --rm "$name" localhost/base
        base=(--build-arg BASE=localhost/base)
    fi
    # The other format has no place for a health check.
    quietly "${buildah[@]}" build --format docker --target cpu "${base[@]}" \
        --build-arg CMAKE_BUILD_PARALLEL_LEVEL="${LAYERTAP_JOBS:-}" -t localhost/layertap .
    expect "the image has a health check" '[CMD layertap-server --health-check]' \
        "${buildah[@]}" inspect --format '{{.Docker.Config.Healthcheck.Test}}' localhost/layertap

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
}

check_compose() {
    need_conda docker-compose docker-compose
    local compose=(docker-compose -f deploy/compose/compose.yaml)
    expect "the Compose file is valid" "target: cpu" "${compose[@]}" config
    expect "so is the GPU's" "driver: nvidia" "${compose[@]}" -f deploy/compose/cuda.yaml config
}
