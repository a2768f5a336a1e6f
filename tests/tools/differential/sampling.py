"""Holds a run's generated tokens against the oracle's logits and the run's settings."""

import math

import torch
from checkpoints import Q
from expressions import Expression
from transformers import RepetitionPenaltyLogitsProcessor

MARGIN = 1e-3  # within which two logits have no right order


def adjusted(logits, generation, prompt, generated):
    """The bias and the repetition penalty are transformers', and the other two OpenAI's."""
    logits = logits.clone()
    for entry in generation.get("logit_bias", []):
        logits[entry["token"]] += entry["bias"]
    if penalty := generation.get("repetition_penalty"):
        so_far = torch.tensor([prompt + generated])
        logits = RepetitionPenaltyLogitsProcessor(penalty)(so_far, logits[None])[0]
    counts = torch.bincount(torch.tensor(generated, dtype=torch.long), minlength=len(logits))
    logits -= counts * generation.get("frequency_penalty", 0)
    return logits - (counts > 0) * generation.get("presence_penalty", 0)


def could_be_chosen(token, logits, generation):
    temperature = generation.get("temperature", 0)
    choices = generation.get("top_k") or len(logits) if temperature else 1
    least = logits.max() + temperature * math.log(generation.get("min_p") or 1e-300)
    return (logits > logits[token] + MARGIN).sum() < choices and logits[token] > least - MARGIN


def expected_end(run, generation, ids, forced):
    """How many tokens the run has, as far as those that came can tell, and why it ends."""
    met = [0] * len(ids)
    if "stop_when" in generation:
        rows = Expression(run, "generated_ids").evaluate(generation["stop_when"])
        met = rows.tolist()
    stops = [Q] * ("stop" in generation) + generation.get("stop_tokens", [])
    for i in range(forced, len(ids)):
        for ends, reason in [
            (ids[i] == 0 and not generation.get("ignore_eos"), "EOS"),
            (ids[i] in stops, "STOP"),
            (met[i], "CONDITION"),
        ]:
            if ends:
                return i + 1, reason
    return generation.get("max_new_tokens", 0), "LENGTH" if generation else "PROMPT"


def fault_of_tokens(run, tokens, finish):
    """What is wrong with them, or None."""
    generation, ids = run.spec.get("generation", {}), [token.id for token in tokens]
    forced = generation.get("forced_tokens", {}).get("ids", [])
    count, reason = expected_end(run, generation, ids, len(forced))
    if len(ids) != count or finish.reason != getattr(finish, f"REASON_{reason}"):
        return f"{len(ids)} tokens came, for reason {finish.reason}, and not {count}, for {reason}"
    for i, token in enumerate(tokens):
        logits = run.values["logits"][run.prompt - 1 + i].detach()
        want = logits.log_softmax(-1)[token.id]
        if abs(token.logprob - want) > 1e-3 * max(1, logits.abs().max()):
            return f"token {i} has the logprob {token.logprob}, expected {want}"
        logits = adjusted(logits, generation, run.ids[: run.prompt], ids[:i])
        if (
            token.id != forced[i]
            if i < len(forced)
            else not could_be_chosen(token.id, logits, generation)
        ):
            return f"token {i} should not be {token.id}"
