# The manifests, applied to a real API server and its controllers. No node runs the pods, so the
# server is then started here with a pod's variables and secrets, and probed as the kubelet would.
# shellcheck disable=SC2016,SC2154

new_certificate() {
    quietly openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj "/CN=$1" \
        -addext "subjectAltName=$2" -keyout "$scratch/$1.key" -out "$scratch/$1.crt"
}

start_control_plane() {
    local store peer port
    store=http://127.0.0.1:$(free_port) peer=http://127.0.0.1:$(free_port) port=$(free_port)
    new_certificate api IP:127.0.0.1
    echo "$TOKEN,admin,1,system:masters" >"$scratch/users"
    background etcd etcd --data-dir "$scratch/etcd" --unsafe-no-fsync \
        --listen-client-urls "$store" --advertise-client-urls "$store" --listen-peer-urls "$peer" \
        --initial-advertise-peer-urls "$peer" --initial-cluster "default=$peer"
    background api kube-apiserver --etcd-servers "$store" --secure-port "$port" \
        --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none \
        --tls-cert-file "$scratch/api.crt" --tls-private-key-file "$scratch/api.key" \
        --token-auth-file "$scratch/users" --authorization-mode RBAC \
        --service-cluster-ip-range 10.96.0.0/24 --service-account-issuer check \
        --service-account-key-file "$scratch/api.key" \
        --service-account-signing-key-file "$scratch/api.key"
    export KUBECONFIG=$scratch/kubeconfig KUBECACHEDIR=$scratch/cache
    quietly kubectl config set-cluster here --server "https://127.0.0.1:$port" \
        --certificate-authority "$scratch/api.crt"
    quietly kubectl config set-credentials admin --token "$TOKEN"
    quietly kubectl config set-context here --cluster here --user admin
    quietly kubectl config use-context here
    await kubectl get --raw /readyz
    background controllers kube-controller-manager --kubeconfig "$KUBECONFIG" --secure-port 0 \
        --leader-elect=false --horizontal-pod-autoscaler-sync-period 1s \
        --controllers statefulset,serviceaccount,horizontalpodautoscaling,disruption,endpointslice
    echo "  Kubernetes $(kube-apiserver --version | cut -d' ' -f2)"
}

field() { kubectl get "$1" -o "jsonpath={$2}"; }
field_is() { [[ $(field "$1" "$2") == "$3" ]]; }

# What a scheduler and a kubelet would report.
mark_ready() {
    quietly kubectl create -f - <<<'{"apiVersion": "v1", "kind": "Binding",
        "metadata": {"name": "layertap-'"$1"'"}, "target": {"name": "node"}}'
    quietly kubectl patch pod "layertap-$1" --subresource status --type merge -p '{"status":
        {"phase": "Running", "podIP": "10.0.0.1'"$1"'", "podIPs": [{"ip": "10.0.0.1'"$1"'"}],
         "conditions": [{"type": "Ready", "status": "True"}]}}'
}

evict() {
    kubectl create --raw "/api/v1/namespaces/$variant/pods/layertap-$1/eviction" -f - \
        <<<'{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "layertap-'"$1"'"}}'
}

# Writes the pod's secrets under FOLDER, where it mounts them, and prints its variables to match.
unpack_pod() {
    local volume path secret key value
    local pairs='{{range $key, $value := .data}}{{$key}} {{$value}}{{"\n"}}{{end}}'
    for volume in $(field pod/layertap-0 '.spec.volumes[?(@.secret)].name'); do
        secret=$(field pod/layertap-0 ".spec.volumes[?(@.name=='$volume')].secret.secretName")
        path=$(field pod/layertap-0 ".spec.containers[0].volumeMounts[?(@.name=='$volume')].mountPath")
        mkdir -p "$1$path"
        kubectl get secret "$secret" -o "go-template=$pairs" | while read -r key value; do
            base64 -d <<<"$value" >"$1$path/$key"
        done
    done
    kubectl get configmap "$(field pod/layertap-0 '.spec.containers[0].envFrom[0].configMapRef.name')" \
        -o "go-template=$pairs" | sed "s| |=|; s|=/|=$1/|"
}

check_pod() {
    local settings address metrics probe command client
    address=127.0.0.1:$(free_port) metrics=127.0.0.1:$(free_port)
    mapfile -t settings < <(unpack_pod "$scratch/$variant")
    local pod=(env "${settings[@]}" PATH="$PWD/build:$PATH" LAYERTAP_MODEL=share/toy
        LAYERTAP_LISTEN="$address" LAYERTAP_METRICS_LISTEN="$metrics")
    background "$variant" "${pod[@]}" layertap-server
    await grep -q 'listening on' "$scratch/$variant.log"
    for probe in startup readiness liveness; do
        command=$(field pod/layertap-0 ".spec.containers[0].${probe}Probe.exec.command[*]")
        if [[ -n $command ]]; then
            expect "the $probe probe's command passes" "" "${pod[@]}" sh -c "$command"
        else # with no token and no TLS
            expect "the $probe probe passes by gRPC" "" \
                build/layertap-server --health-check --listen "$address"
        fi
    done
    client=(build/layertap generate -s "$address" "$PROMPT" -n 5)
    [[ $variant == base ]] || client+=(--tls-ca "$scratch/layertap.crt" --tls-name layertap)
    expect "a client with the token is served" "$ANSWER" env LAYERTAP_TOKEN="$TOKEN" "${client[@]}"
    expect "one without is not" "token" fails "${client[@]}"
    expect "the autoscaler's metric exists" "$(field hpa/layertap '.spec.metrics[0].pods.metric.name') " \
        python3 -c "import http.client as h; c = h.HTTPConnection('$metrics')
c.request('GET', '/metrics'); print(c.getresponse().read())"
}

check_variant() {
    local variant=$1
    echo "  -- $variant"
    quietly kubectl create namespace "$variant"
    quietly kubectl label namespace "$variant" pod-security.kubernetes.io/{enforce,warn}=restricted
    quietly kubectl config set-context here --namespace "$variant"
    quietly kubectl create secret generic layertap-tokens --from-literal "tokens=ann $TOKEN"
    quietly kubectl create secret tls layertap-tls --cert "$scratch/layertap.crt" --key "$scratch/layertap.key"
    expect "it applies, strictly and with no warning" "created" \
        kubectl apply -k "deploy/kubernetes/$variant" --validate=strict --warnings-as-errors
    await kubectl get pod/layertap-{0,1} pvc/models-layertap-{0,1}
    expect "the autoscaler makes two restricted pods with GPUs" 1 \
        field pod/layertap-1 '.spec.containers[0].resources.limits.nvidia\.com/gpu'
    mark_ready 0
    mark_ready 1
    await field_is endpointslices '.items[*].endpoints[*].conditions.ready' 'true true'
    expect "the service has both, at their port" 50051 field endpointslices '.items[*].ports[*].port'
    check_pod
    await field_is pdb/layertap .status.disruptionsAllowed 1
    expect "one may be evicted" Success evict 0
    expect "and not the other" "disruption budget" fails evict 1
}

check_kubernetes() {
    need_conda kube-apiserver etcd kubernetes-server kubernetes-client
    quietly ./dev build layertap layertap-server
    start_control_plane
    quietly kubectl create -f - <<<'{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node"}}'
    new_certificate layertap DNS:layertap
    check_variant base
    check_variant tls
}
