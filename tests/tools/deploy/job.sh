# The Indexed Job, applied to a real API server and its job controller. No node runs the pods, so
# each pod's command is run here with the pod's index, and its end is reported as a kubelet would.
# shellcheck disable=SC2154

# shellcheck source=tests/tools/deploy/parts.sh
source tests/tools/deploy/parts.sh

# The name of the pod of that index that has not run yet.
pending_pod() {
    kubectl get pods --output name --field-selector status.phase=Pending \
        --selector "batch.kubernetes.io/job-completion-index=$1" | grep .
}

# start_pod POD [FLAG...]: with the scratch folder as its volume, and the toy as its model.
start_pod() {
    local command source
    read -ra command <<<"$(field "$1" '.spec.containers[0].command[*]') $(field "$1" '.spec.containers[0].args[*]')"
    source=$(field "$1" '.spec.containers[0].env[?(@.name=="JOB_COMPLETION_INDEX")].valueFrom.fieldRef.fieldPath')
    command=("${command[@]//\/data/$scratch}")
    command=("${command[@]/#--model=*/--model=$TOY}")
    command=("${command[@]/layers.6./layers.1.}")
    background pod env JOB_COMPLETION_INDEX="$(field "$1" ".${source//.kubernetes./\\.kubernetes\\.}")" \
        "${command[@]}" "${@:2}"
}

# report_exit POD STATUS [CONDITION]
report_exit() {
    local phase=Succeeded
    (($2 == 0)) || phase=Failed
    quietly kubectl patch "$1" --subresource status --type merge -p '{"status": {"phase": "'$phase'",
        "conditions": [{"type": "'"${3:-Initialized}"'", "status": "True"}],
        "containerStatuses": [{"name": "harvest", "image": "layertap", "imageID": "", "ready": false,
            "restartCount": 0, "state": {"terminated": {"exitCode": '"$2"'}}}]}}'
}

# finish_pod POD: waits for the pod that was started last.
finish_pod() {
    local status=0
    wait $! 2>/dev/null || status=$?
    report_exit "$1" "$status"
}

# run_index INDEX [FLAG...]
run_index() {
    local pod
    await pending_pod "$1"
    pod=$(pending_pod "$1")
    start_pod "$pod" "${@:2}"
    finish_pod "$pod"
}

apply_job() {
    quietly kubectl create namespace "$1"
    quietly kubectl label namespace "$1" pod-security.kubernetes.io/{enforce,warn}=restricted
    quietly kubectl config set-context here --namespace "$1"
    await kubectl get serviceaccount default
    kubectl apply -k deploy/kubernetes/harvest --validate=strict --warnings-as-errors
}

check_job() {
    need_conda kube-apiserver etcd kubernetes-server kubernetes-client
    local job=job/layertap-harvest pod index
    prepare_parts 6000
    start_control_plane
    background jobs kube-controller-manager --kubeconfig "$KUBECONFIG" --secure-port 0 \
        --leader-elect=false --controllers job

    expect "it applies, strictly and with no warning" created apply_job harvest
    await field_is $job .status.active 8
    pod=$(pending_pod 3)
    expect "the controller makes restricted pods that know their number" --part=auto/8 \
        field "$pod" '.spec.containers[0].command'
    start_pod "$pod" "${SLOWLY[@]}"
    await_shard "$scratch/acts" 3
    kill -KILL $!
    finish_pod "$pod"
    report_exit "$(pending_pod 5)" 143 DisruptionTarget
    for index in 7 6 4 2 1 0; do run_index $index; done
    expect "reading names the parts that were killed and evicted" \
        "part 5 is missing and part 3 is unfinished" fails read_back "$scratch/acts"
    run_index 5
    run_index 3
    expect "the pod that replaces the killed one resumes" "had been done" cat "$scratch/pod.log"
    expect "the Job completes" "condition met" kubectl wait $job --for condition=Complete
    expect "the eviction did not count as a failure" "" field_is $job .status.failed 1
    expect "the parts equal one harvest" "the same bytes" read_back "$scratch/acts"

    quietly apply_job mistaken
    run_index 0 --max-tokens 3
    await field_is $job '.status.conditions[?(@.type=="FailureTarget")].reason' PodFailurePolicy
    expect "a part that does not fit the folder fails the Job at once" "has another request" \
        cat "$scratch/pod.log"
}
