#!/usr/bin/env bash
# ./dev demo, once built: demo.sh BUILD_FOLDER. Each command starts a private server, and is shown
# as it can be typed at the top of the project.
set -euo pipefail
cd "$(dirname "$0")/.."
build=${1#"$PWD"/}
unset LAYERTAP_ADDRESS LAYERTAP_MODEL

HUB_UNREACHABLE=4
bold='' plain=''
if [[ -t 1 && -z ${NO_COLOR:-} ]]; then bold=$'\e[1m' plain=$'\e[0m'; fi

heading() { printf '\n%s%s%s\n' "$bold" "$1" "$plain"; }

# Shows a layertap command, with a line for each edit, capture and source, and runs it.
show() {
    local word words=("$build/layertap" "$@")
    printf '$'
    for word in "${words[@]}"; do
        case $word in
        --capture | --edit | --source) printf ' \\\n      %s' "$word" ;;
        *[!a-zA-Z0-9_./=-]*) printf " '%s'" "$word" ;;
        *) printf ' %s' "$word" ;;
        esac
    done
    echo
    "${words[@]}"
}

trace_gpt2() {
    local model=(-m openai-community/gpt2) prompt='The Eiffel Tower is in the city of'
    heading "1. GPT-2 completes a prompt."
    show generate "${model[@]}" "$prompt" -n 2

    heading "2. Capture the last token's stream after each of the last blocks, read as a next token."
    show trace "${model[@]}" "$prompt" --decode \
        --capture 'lens: layers[8:12].layer_output[-1] -> topk(unembed(x), 3).indices'

    heading "3. After block 6, replace \"Eiffel Tower\" with another landmark, and the answer changes."
    show generate "${model[@]}" "$prompt" -n 2 --compare --source 'other=The Colosseum' \
        --edit 'layers.6.layer_output[1:5] = other.layers.6.layer_output[-1]'
}

trace_toy() {
    local model=(-m share/toy) prompt='A fox jumps over the dog. A fox'
    heading "1. The toy continues a phrase that repeats."
    show generate "${model[@]}" "$prompt" -n 5

    heading "2. Capture where block 1's heads look from the last \"fox\": at position 2, \"jumps\"."
    show trace "${model[@]}" "$prompt" \
        --capture 'looks_at: layers.1.self_attn.attention_probabilities[-1] -> argmax(x, dim=-1)'

    heading "3. Silence head 0.0, which tells each token what came before it, and the copying stops."
    show generate "${model[@]}" "$prompt" -n 5 --compare \
        --edit 'layers.0.self_attn.attention_head_outputs[:, 0] = 0'
}

status=0
"$build/layertap" describe -m openai-community/gpt2 >/dev/null || status=$?
case $status in
0) HF_HUB_OFFLINE=1 trace_gpt2 ;; # the cache has just been brought up to date
"$HUB_UNREACHABLE")
    heading "The hub cannot be reached, so this traces the toy model in place of GPT-2."
    trace_toy
    ;;
*) exit "$status" ;;
esac
printf '\nNext: %s/layertap --help, and docs/tracing.md for every path and expression.\n' "$build"
