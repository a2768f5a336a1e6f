"""Times vLLM on a checkpoint, as workloads.py times the server, in a process of its own.

Standard input has the cases as JSON: each decoding's contexts and each prefill's length, by name.
"""

import json
import sys

from models import random_ids
from workloads import STEPS, best_seconds, step_seconds


def main():
    import vllm

    cases = json.load(sys.stdin)
    longest = max(*map(max, cases["decodings"].values()), *cases["prefills"].values())
    engine = vllm.LLM(
        sys.argv[1],
        skip_tokenizer_init=True,
        enable_prefix_caching=True,
        max_model_len=longest + STEPS + 2,
    )

    def prompts(lengths):
        return [{"prompt_token_ids": random_ids(length, cases["vocab"])} for length in lengths]

    def generating(batch, new):
        how = vllm.SamplingParams(max_tokens=new, temperature=0, ignore_eos=True, detokenize=False)
        return lambda: engine.generate(batch, how, use_tqdm=False)

    times = {}
    for name, contexts in cases["decodings"].items():
        batch = prompts(contexts)
        [times[name]] = step_seconds(lambda new, batch=batch: generating(batch, new))
    for name, length in cases["prefills"].items():
        [times[name]] = best_seconds(lambda length=length: generating(prompts([length]), 1))
    print(f"times: {json.dumps(times)}")


if __name__ == "__main__":
    main()
