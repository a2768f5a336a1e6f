from dataclasses import replace

import numpy as np
import pytest
from harness import STREAM, assert_close, log_softmax, scripted
from layertap import Generation, RequestError, Run


def ids_of(tokens):
    return [token.id for token in tokens]


def test_greedy_and_steered(model, expected):
    plain = model.generate(expected.text, 10, ignore_eos=True, captures="logits[-1:]")
    assert ids_of(plain.generated) == expected.index["greedy"]
    assert plain.tokens.ids == expected.ids + expected.index["greedy"]
    assert_close(plain["logits[-1:]"], expected.generated("greedy"))
    assert (plain.reason, str(plain)) == ("length", plain.text)

    edits = {f"{STREAM}[-1:]": "x + v"}
    steered = model.generate(expected.text, 10, ignore_eos=True, edits=edits, v=expected.v)
    assert ids_of(steered.generated) == expected.index["steered"] != expected.index["greedy"]


def test_stream(model, expected):
    edits = {f"{STREAM}[-1:]": "x + v"}
    stream = model.stream(
        expected.text, 10, ignore_eos=True, edits=edits, v=expected.v, captures="logits[-1:]"
    )
    assert ids_of(stream) == expected.index["steered"]
    assert_close(stream.result()["logits[-1:]"], expected.generated("steered"))


def test_each_prompt_has_its_own_seed(model):
    many = model.generate([[1]] * 3, temperature=2, seed=5, batch=2)
    assert many[0].seed == 5
    for result in many:
        assert result.generated == model.generate([1], temperature=2, seed=result.seed).generated
    others = model.generate([[1]] * 3, temperature=2, seed=6)
    assert len({tuple(result.tokens.ids) for result in many + others}) == 6


def test_later_prompts_seeds_are_splitmix64s(model):
    """The finaliser leaves 0 alone, so these are that generator's first numbers from the seed 0."""
    seeds = [result.seed for result in model.generate([[1]] * 4, 1, temperature=1, seed=0)]
    assert seeds == [0, 0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


@pytest.mark.parametrize("option", [{"top_p": 0.9}, {"top_k": 5}])
def test_a_filter_needs_a_temperature(model, option):
    with pytest.raises(RequestError, match=f"{next(iter(option))} .* give a temperature"):
        model.generate([1], **option)


def test_top_p_of_zero_is_not_taken_for_no_filter(model):
    with pytest.raises(ValueError, match="top_p must be above 0"):
        model.generate([1], temperature=1, top_p=0)


def test_a_runs_generation_takes_what_it_leaves_unset_from_the_call(model, expected):
    own = Generation(10, ignore_eos=True)
    runs = [Run(expected.text, generation=each) for each in (own, replace(own, temperature=0))]
    sampled, greedy = model.generate(runs, temperature=2, seed=3)
    alone = model.generate(expected.text, 10, ignore_eos=True, temperature=2, seed=3)
    assert sampled.generated == alone.generated
    assert ids_of(greedy.generated) == expected.index["greedy"] != ids_of(sampled.generated)
    with pytest.raises(ValueError, match="max_new_tokens would reach no run"):
        model.generate(runs, 5)
    with pytest.raises(ValueError, match="cannot have a generation"):
        model.score(runs, [4])


def test_score(model, expected):
    ids, logprobs = expected.ids, log_softmax(expected["logits"])
    each = logprobs[np.arange(len(ids) - 1), ids[1:]]
    assert_close(model.score(ids[:3], ids[3:]), each[2:].sum())
    assert_close(model.score(ids[:3], [ids[3:4], ids[3:6]]), [each[2], each[2:5].sum()])
    assert_close(model.score([1], expected.text), model.score([1], ids))


TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% generation %}{{ message | tojson }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}>{{ mood }}{% endif %}"""
MESSAGES = [{"role": "system", "content": "x"}, {"role": "user", "content": "<é>"}]


def chatting(template, requests=None):
    def trace(request, _):
        requests.append(request)
        yield from [{"finish": {"reason": 1}}, {"usage": {}}]

    return scripted(trace, {"chat_template": template, "special_tokens": {"bos_token": "<s>"}})


def test_chat_messages_go_through_the_template():
    requests = []
    with chatting(TEMPLATE, requests) as model:
        model.generate(MESSAGES)
        assert model.chat_text(MESSAGES, mood="glad").endswith(">glad")
        with pytest.raises(ValueError, match="no robots"):
            model.chat_text([{"role": "robot"}])
    assert requests[0].runs[0].text == '<s>\n{"role": "user", "content": "<é>"}>'
    assert requests[0].runs[0].no_special_tokens


def test_chat_is_as_transformers_renders_it():
    utilities = pytest.importorskip(
        "transformers.utils.chat_template_utils", reason="transformers is not installed"
    )
    wanted, _ = utilities.render_jinja_template(
        [MESSAGES], chat_template=TEMPLATE, add_generation_prompt=True, bos_token="<s>"
    )
    with chatting(TEMPLATE) as model:
        assert [model.chat_text(MESSAGES)] == wanted


@pytest.mark.parametrize("template", ["{{ messages.__class__.__name__ }}", "{{ messages.pop() }}"])
def test_a_template_stays_in_the_sandbox(template):
    with chatting(template) as model, pytest.raises(ValueError, match="unsafe"):
        model.chat_text(MESSAGES)


def test_chat_without_a_template(model):
    with pytest.raises(ValueError, match="no chat template"):
        model.generate(MESSAGES)
