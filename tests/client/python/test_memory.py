"""Generation that looks back, stops on a probe, is followed, or is sampled many times."""

import functools
import json
import subprocess

import layertap
import numpy as np
import pytest
import torch
import transformers
from harness import FIXTURE, STREAM, assert_close
from layertap import Capture, Generation, PerPrompt, RequestError, Run, RunError

IDS, OTHER = [5, 9, 2, 7, 5], [11, 3]
EARLY = "layers.0.layer_output"
SURE = {"ignore_eos": True}


@functools.cache
def reference():
    return transformers.AutoModelForCausalLM.from_pretrained(FIXTURE).eval()


def forward(ids, edit=lambda x, early: x):
    """The logits, and block 0's output. `edit` is of block 1's."""
    blocks, early = reference().transformer.h, []
    with (
        blocks[0].register_forward_hook(lambda *call: early.append(call[2][0])),
        blocks[1].register_forward_hook(lambda *call: edit(call[2][0], early[0])[None]),
        torch.no_grad(),
    ):
        return reference()(torch.tensor([ids])).logits[0], early[0]


def greedy(count, logits_after):
    tokens = []
    for _ in range(count):
        tokens.append(int(logits_after(tokens).argmax()))
    return tokens


def ids_of(result):
    return [token.id for token in result.generated]


def test_a_running_total_goes_on_from_step_to_step(model, expected):
    v = torch.tensor(expected.v)

    def edit(x, early):
        return x + (early @ v).tanh().cumsum(0)[:, None] * v

    tokens = greedy(12, lambda so_far: forward(IDS + so_far, edit)[0][-1])
    edits = {STREAM: f"x + cumsum(tanh({EARLY} @ v), dim=0)[:, None] * v"}
    got = model.generate(IDS, 12, edits=edits, captures="logits", v=v, **SURE)
    assert ids_of(got) == tokens != ids_of(model.generate(IDS, 12, **SURE))
    assert_close(got["logits"], forward(IDS + tokens[:-1], edit)[0])


def test_an_edit_reads_the_row_before(model):
    def edit(x, early):
        return torch.cat([x[: len(IDS)], x[len(IDS) :] - 3 * early[len(IDS) - 1 : -1]])

    tokens = greedy(8, lambda so_far: forward(IDS + so_far, edit)[0][-1])
    edits = {f"{STREAM}[prompt:]": f"x - 3 * {EARLY}[positions - 1]"}
    got = model.generate(IDS, 8, edits=edits, captures="input_ids[positions - 1]", **SURE)
    assert ids_of(got) == tokens != ids_of(model.generate(IDS, 8, **SURE))
    assert got["input_ids[positions - 1]"].tolist() == [IDS[-1], *IDS, *tokens[:-2]]


@pytest.mark.parametrize("forced", [None, [1, 2, 3]])
def test_looking_ahead_fails_whatever_has_been_computed(model, forced):
    edits = {f"{STREAM}[prompt:]": "x + input_ids[positions + 1][:, None]"}
    with pytest.raises(RunError, match="out of range"):
        model.generate(IDS, 3, edits=edits, forced=forced, **SURE)


def test_a_probe_stops_the_run(model, expected):
    tokens = greedy(12, lambda so_far: forward(IDS + so_far)[0][-1])
    scores = forward(IDS + tokens[:-1])[1][len(IDS) - 1 :] @ torch.tensor(expected.v)
    scores *= 1 if scores.argmax() > 0 else -1
    sign = float(scores[0] / (forward(IDS)[1][-1] @ torch.tensor(expected.v)))
    level, count = float(scores.max()) - 1e-3, int(scores.argmax()) + 1
    condition = f"{EARLY}[-1:] @ probe > level"
    got = model.generate(IDS, 12, stop_when=condition, probe=sign * expected.v, level=level, **SURE)
    assert (ids_of(got), got.reason) == (tokens[:count], "condition")
    assert count > 1


def test_no_forced_token_ends_a_run(model):
    got = model.generate(IDS, 9, forced=[4, 4], stop_when="positions >= 0", **SURE)
    assert (len(got.generated), got.reason) == (3, "condition")
    got = model.generate(IDS, 9, forced=[4, 4], stop_tokens=[4], logit_bias={4: 99}, **SURE)
    assert (ids_of(got), got.reason) == ([4, 4, 4], "stop")


@pytest.mark.parametrize("count", [1, 2])
def test_a_run_that_is_stopped_within_a_character_keeps_its_bytes(model, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(FIXTURE)
    start = tokenizer.convert_tokens_to_ids("â")  # the first of a character's three bytes
    got = model.generate(
        IDS, 9, logit_bias={start: 99}, stop_when=f"positions >= prompt - 2 + {count}"
    )
    assert got.text == tokenizer.decode([start] * count) == "\ufffd" * count


def test_contrastive_decoding(model):
    def contrast(so_far):
        mine, theirs = (forward(start + so_far)[0][-1] for start in (IDS, OTHER))
        return mine + 4 * (mine - theirs)

    tokens, sources = greedy(8, contrast), {"weak": Run(OTHER, follow=True)}
    edits, captures = {"logits[-1:]": "x + 4 * (x - weak)"}, ["weak.logits", "generated_ids"]
    for got in model.generate(
        [IDS] * 2, 8, edits=edits, sources=sources, captures=captures, **SURE
    ):
        assert ids_of(got) == got["generated_ids"].tolist() == tokens
        assert_close(got["weak.logits"], forward(OTHER + tokens[:-1])[0])
    assert tokens != ids_of(model.generate(IDS, 8, **SURE))


@pytest.mark.parametrize("forced", [None, [8, 9, 10]])
def test_each_streamed_token_has_its_own_rows(model, forced):
    captures = {
        "ids": "input_ids",
        "blocks": Capture("layers.*.layer_output[-1:]", dtype="mxfp8"),
        "kl": "kl(logits[-1:], weak.logits[-1:])",
        "even": "input_ids[prompt::2]",
        "centred": Capture(STREAM, "x - mean(x, dim=0)"),
    }
    sources = {"weak": Run(OTHER, follow=True)}
    stream = model.stream(IDS, 6, captures=captures, sources=sources, forced=forced, **SURE)
    tokens, whole = list(stream), stream.result()
    fed = [IDS, *([token.id] for token in tokens[:-1])]
    assert [token.values["ids"].tolist() for token in tokens] == fed
    for number, token in enumerate(tokens):
        assert token.values.keys() == {"ids", "blocks", "kl"} | ({"even"} if number % 2 else set())
        assert np.array_equal(token.values["blocks"], whole["blocks"][:, number : number + 1])
        assert token.values["kl"].tolist() == [whole["kl"][number]]


def test_the_bias_and_the_repetition_penalty_are_transformers(model):
    plain = model.generate(IDS, 16, **SURE)
    bias = {7: 1.5, 30: 2.0, ids_of(plain)[0]: -1.0}
    want = reference().generate(
        torch.tensor([IDS]),
        max_new_tokens=16,
        do_sample=False,
        repetition_penalty=1.4,
        sequence_bias=[[[token], value] for token, value in bias.items()],
    )[0, len(IDS) :]
    got = model.generate(IDS, 16, repetition_penalty=1.4, logit_bias=bias)
    assert ids_of(got) == want.tolist() != ids_of(plain)
    logprobs = forward(IDS + ids_of(got)[:-1])[0][len(IDS) - 1 :].log_softmax(-1)
    assert_close(got.logprobs, logprobs.gather(1, want[:, None])[:, 0])


def test_the_frequency_and_presence_penalties_count_generated_tokens_alone(model):
    def penalised(so_far):
        logits = forward(IDS + so_far)[0][-1]
        counts = torch.bincount(torch.tensor(so_far, dtype=torch.long), minlength=len(logits))
        return logits - 0.3 * counts + 1.5 * (counts > 0)

    got = model.generate(IDS, 20, frequency_penalty=0.3, presence_penalty=-1.5, **SURE)
    assert ids_of(got) == greedy(20, penalised) != ids_of(model.generate(IDS, 20, **SURE))


def test_the_filters_keep_what_transformers_keep(model):
    logits = forward(IDS)[0][-1:]
    for warper in [
        transformers.TemperatureLogitsWarper(1.5),
        transformers.TopKLogitsWarper(12),
        transformers.TopPLogitsWarper(0.95),
        transformers.MinPLogitsWarper(0.55),
    ]:
        before, logits = logits, warper(None, logits)
    kept = set(logits[0].isfinite().nonzero()[:, 0].tolist())
    assert 1 < len(kept) < before.isfinite().sum()
    filters = {"temperature": 1.5, "top_k": 12, "top_p": 0.95, "min_p": 0.55}
    assert {ids_of(each)[0] for each in model.generate(IDS, 1, n=400, seed=1, **filters)} == kept


def test_samples_share_their_prompts_rows(model):
    prompts = [list(range(100, 140)), list(range(140, 180))]
    shift = {"edits": {"logits[-1:, 3]": "x + by"}, "by": PerPrompt([0.0, 99.0])}
    got = model.generate(prompts, 2, n=16, temperature=2, seed=3, **shift, **SURE)
    assert [each.prompt.ids for each in got] == [prompts[0]] * 16 + [prompts[1]] * 16
    assert len({each.seed for each in got}) == 32
    assert got.usage.block_rows == 4 * 2 * (40 + 16)
    assert all(ids_of(each) == [3, 3] for each in got[16:])
    again = model.generate(prompts[0], 2, temperature=2, seed=got[5].seed, **SURE)
    assert again.generated == got[5].generated


def test_a_runs_own_seed_gives_its_samples_others(model):
    run = Run(IDS, generation=Generation(temperature=1, seed=8))
    seeds = [each.seed for each in model.generate(run, 1, n=3)]
    assert seeds == [each.seed for each in model.generate(IDS, 1, n=3, temperature=1, seed=8)]


def test_a_keyword_that_an_expression_names_is_an_operand(model):
    got = model.generate(IDS, 2, captures={"c": "positions * n + min_p"}, n=2, min_p=1, **SURE)
    assert got["c"].tolist() == [1, 3, 5, 7, 9, 11]


@pytest.mark.parametrize(
    ("prompt", "captures"),
    [
        (IDS, {"c": "k = 1; n = 2\npositions * n"}),
        (IDS, {"n": "positions * 2", "c": "1 * n"}),
        (Run(IDS, operands={"n": 2}), {"c": "positions * n"}),
    ],
)
def test_a_name_that_is_given_otherwise_leaves_the_keyword_an_option(model, prompt, captures):
    got = model.generate(prompt, 1, captures=captures, n=3, temperature=1)
    assert [each["c"].tolist() for each in got] == [[0, 2, 4, 6, 8]] * 3


FOLLOWED = {"sources": {"weak": Run(OTHER, follow=True)}}
LOOP = {f"{EARLY}[prompt:]": f"x + {STREAM}[positions - 1]"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop_when": f"{EARLY}[:, 0] > 1"}, r"stop_when: .*4 rows .*\[-1:\]"),
        ({"stop_when": f"{EARLY}[-1:, 0] > mean({EARLY})"}, "not from later rows"),
        ({"stop_when": f"grad(logits[-1, 0], {EARLY}[-1:, 0])"}, "or a gradient"),
        ({"edits": {f"{STREAM}[-1:]": "x * generated_ids[:, None]"}}, "come after.*input_ids"),
        ({"edits": {STREAM: f"x + weak.{EARLY}[positions - 1]"}, **FOLLOWED}, "by a slice"),
        ({"edits": {f"{STREAM}[-1:]": f"x + {EARLY}[prompt + 1]"}}, "come after"),
        ({"edits": {f"{EARLY}[-1:]": f"x + {STREAM}[positions - 1]"}}, "a cycle"),
        ({"edits": {f"{STREAM}[-1:]": "x + mean(weak, dim=0)"}, **FOLLOWED}, "come after"),
        ({"edits": LOOP, "captures": Capture(EARLY, "grad(sum(logits))")}, "such a loop"),
        ({"captures": f"{EARLY}[argmax(logits[-1, :3])]"}, "a row for each selected"),
        ({"captures": "logits[positions - 1, input_ids]"}, "gather"),
        ({"sources": {"weak": Run(OTHER, follow=True, generation=Generation())}}, "of its own"),
        ({"min_p": 0.1}, "min_p .* give a temperature"),
        ({"min_p": 2, "temperature": 1}, "min_p is 2"),
        ({"repetition_penalty": -1}, "repetition_penalty is -1"),
        ({"presence_penalty": np.nan}, "presence_penalty must be finite"),
        ({"logit_bias": {9999: 1}}, "logit_bias has the id 9999"),
        ({"logit_bias": {1: np.inf}}, "logit_bias of token 1"),
        ({"stop_tokens": [9999]}, "stop_tokens has the id 9999"),
    ],
)
def test_refusals_of_the_server(model, options, message):
    with pytest.raises(RequestError, match=message):
        model.generate(IDS, 4, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 2}, "give a temperature"),
        ({"n": 0, "temperature": 1}, "n is a whole number"),
        ({"n": 10**9, "temperature": 1}, "n is a whole number"),
        ({"repetition_penalty": 0}, "above 0"),
        ({"repetition_penalty": 1e-50}, "above 0"),
        ({"top_p": 1e-50, "temperature": 1}, "above 0"),
        ({"logit_bias": {"a": 1}}, "logit_bias takes token ids"),
        ({"stop_tokens": "a"}, "stop_tokens takes token ids"),
        ({"stop_when": ""}, "stop_when is empty"),
    ],
)
def test_refusals_of_the_client(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        model.generate(IDS, 4, **options)


def test_only_a_run_that_goes_on_has_generated_ids(model):
    with pytest.raises(RequestError, match="neither generates nor is forced"):
        model.capture(IDS, "generated_ids")


def test_the_command_agrees(model, tmp_path):
    edit, condition = "x + 2 * (x - weak)", "positions > prompt + 3"
    settings = {"temperature": 0.9, "min_p": 0.01, "repetition_penalty": 1.2, "seed": 4}
    settings |= {"frequency_penalty": 0.2, "presence_penalty": -0.1, "stop_when": condition}
    want = model.generate(
        "Mary went",
        n=3,
        logit_bias={7: 2},
        stop_tokens=[7],
        edits={"logits[-1:]": edit},
        sources={"weak": layertap.Run("John", follow=True)},
        **settings,
    )

    def command(*words):
        line = ["layertap", *words, f"--server={model.address}", "--json"]
        runs = json.loads(subprocess.check_output(line))["runs"]
        return [([token["id"] for token in run.get("tokens", [])], run["finish"]) for run in runs]

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    flags += ["--samples=3", "--logit-bias=7=2", "--stop-tokens=7", "--follow=weak=John"]
    got = command("generate", "Mary went", f"--edit=logits[-1:] = {edit}", *flags)
    assert got == [(ids_of(each), each.reason) for each in want]

    settings |= {"max_new_tokens": 20, "logit_bias": [{"token": 7, "bias": 2}], "stop_tokens": [7]}
    edits = [{"path": "logits[-1:]", "expr": edit}]
    leader = {"name": "a", "text": "Mary went", "generation": settings, "edits": edits}
    file = tmp_path / "request.json"
    file.write_text(
        json.dumps({"runs": [leader, {"name": "weak", "text": "John", "follows": "a"}]})
    )
    assert command("trace", f"--request={file}")[0] == got[0]


@pytest.mark.parametrize("flag", ["source", "follow"])
def test_the_command_captures_a_path_of_another_run(model, tmp_path, flag):
    file, path = tmp_path / "values.npy", "weak.logits[-1]"
    flags = [f"--server={model.address}", f"--{flag}=weak=John", f"--out={file}"]
    subprocess.run(["layertap", "generate", "Mary went", "-c", path, *flags], check=True)
    ids = transformers.AutoTokenizer.from_pretrained(FIXTURE)("John").input_ids
    assert_close(np.load(file), forward(ids)[0][-1])
