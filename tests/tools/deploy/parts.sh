# What the checks of a harvest in parts have in common, whichever scheduler starts the parts.
# shellcheck disable=SC2154

TOY=$PWD/share/toy
TOY_HARVEST=(--model "$TOY" --capture layers.1.layer_output --dtype float16)
# Prompts run one at a time into small shards, so that a part lasts long enough to be killed midway.
# shellcheck disable=SC2034
SLOWLY=(--batch 1 --jobs 1 --shard-size 64K)

# prepare_parts PROMPTS: writes prompts.txt, and harvests it with one command into whole/.
prepare_parts() {
    need_venv reader grpcio==1.78.0 protobuf==6.33.5 numpy==2.2.6
    quietly ./dev build layertap layertap-server
    PATH=$PWD/build:$PATH
    seq -f "$PROMPT, number %g" "$1" >"$scratch/prompts.txt"
    quietly layertap harvest "$scratch/prompts.txt" "${TOY_HARVEST[@]}" --threads 1 --out "$scratch/whole"
}

# Reads a folder back with the Python client, and compares every tensor with whole/'s.
read_back() {
    PYTHONPATH=client/python/src .tools/reader/bin/python - "$1" "$scratch/whole" <<'PYTHON'
import sys

import layertap


def joined(folder):
    shards = list(layertap.shards(folder))
    return {name: b"".join(shard[name].tobytes() for shard in shards) for name in shards[0]}


if joined(sys.argv[1]) != joined(sys.argv[2]):
    sys.exit("the rows differ")
print("the same bytes")
PYTHON
}

# await_shard FOLDER INDEX: unlike await, it notices the part's first shard at once.
await_shard() {
    local end=$((SECONDS + 120))
    until compgen -G "$1/part-0000$2-of-*/shard-00000.safetensors" >/dev/null; do
        ((SECONDS < end)) || die "part $2 wrote no shard"
        sleep 0.01
    done
}
