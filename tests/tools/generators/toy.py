"""Trains the toy checkpoint: a two-block Llama that continues a repeated phrase.

    python tests/tools/generators/toy.py [FOLDER]

It needs torch and transformers, and about a minute of one core. The phrases are random tokens,
so nothing can be memorised: the model has to find the last token's earlier occurrence and copy what
followed it. The script ends by measuring that on fresh phrases and naming the heads that do it.

Left to itself for minutes, a model this small only learns to guess among the tokens that it has
seen. So the first quarter of training also rewards heads 0.0 and 1.0 for looking where an induction
circuit looks. The rest uses the next token's loss alone.
"""

import random
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM

# Each of these is one token after a space. Other text falls back to shorter pieces and to bytes.
WORDS = """
    the The a an and or of in on to is was it that with from over under near by at for
    red blue green black white gold old new big small quick slow lazy cold warm
    cat dog fox owl bee cow hen fish frog bear wolf goat horse mouse
    sun moon star rain snow wind sea hill tree leaf road city town house door boat book bell
    runs jumps sees eats sings sleeps likes finds one two three four five six seven eight nine ten
    Eiffel Tower Paris Rome London John Mary
"""
STEPS = 1200
GUIDED_STEPS = 300
PEAK_RATE = 3e-3
TOKENS_PER_STEP = 1536
LENGTHS = [32, 64, 128]
IGNORED = -100  # the label that transformers leaves out of the loss


def make_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1000, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([" " + word for word in WORDS.split()], trainer)
    return tokenizer


def make_model(vocabulary: int) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=96,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=3,
        rope_parameters={"rope_type": "default", "rope_theta": 100000.0},
        max_position_embeddings=LENGTHS[-1],
        tie_word_embeddings=True,
        initializer_range=0.06,
        bos_token_id=None,
        eos_token_id=None,
        attn_implementation="eager",
    )
    model = LlamaForCausalLM(config)
    # Without biases, a head can attend by position alone only if all tokens share a direction.
    model.get_input_embeddings().weight.data[:, :16] += 0.15
    return model


def make_sequence(rng: random.Random, vocabulary: int, length: int) -> tuple[list[int], list[int]]:
    """Copies of a phrase between random gaps, and labels for the tokens that can be foreseen."""
    phrase = rng.choices(range(vocabulary), k=rng.randint(2, length // 2 - 2))
    ids: list[int] = []
    labels: list[int] = []
    copies = 0
    while len(ids) < length:
        # Gaps keep the model from copying at a fixed distance.
        gap = rng.choices(range(vocabulary), k=rng.choice([0, rng.randint(1, length // 8)]))
        ids += gap + phrase
        labels += [IGNORED] * (len(gap) + 1)
        labels += phrase[1:] if copies else [IGNORED] * (len(phrase) - 1)
        copies += 1
    return ids[:length], labels[:length]


def make_batch(
    rng: random.Random, vocabulary: int, count: int, length: int
) -> tuple[torch.Tensor, torch.Tensor]:
    ids, labels = zip(*(make_sequence(rng, vocabulary, length) for _ in range(count)), strict=True)
    return torch.tensor(ids), torch.tensor(labels)


def head_scores(
    pattern: torch.Tensor, ids: torch.Tensor, labels: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """One head's attention, query by query, on the previous token and on tokens that came just
    after an earlier occurrence of the query's own. The second is induction."""
    same_token = ids[:, :-1, None] == ids[:, None, :-1]
    induction = (pattern[:, :-1, 1:] * same_token).sum(-1)
    return pattern.diagonal(-1, 1, 2), induction[labels[:, 1:] != IGNORED]


def train(model: LlamaForCausalLM) -> None:
    rng = random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), PEAK_RATE, (0.9, 0.98))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1, 2 * (1 - step / STEPS))
    )
    for step in range(STEPS):
        guided = step < GUIDED_STEPS
        length = LENGTHS[0] if guided else rng.choice(LENGTHS)
        ids, labels = make_batch(rng, model.config.vocab_size, TOKENS_PER_STEP // length, length)
        output = model(ids, labels=labels, use_cache=False, output_attentions=guided)
        loss = output.loss
        if guided:
            previous, _ = head_scores(output.attentions[0][:, 0], ids, labels)
            _, induction = head_scores(output.attentions[1][:, 0], ids, labels)
            loss = loss - (previous + 1e-9).log().mean() - (induction + 1e-9).log().mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {output.loss.item():.3f}", flush=True)


def report(model: LlamaForCausalLM) -> None:
    """Prints the accuracy on phrases that training never drew, and where each head looks."""
    ids, labels = make_batch(random.Random(1), model.config.vocab_size, 200, LENGTHS[-1])
    output = model(ids, output_attentions=True)
    scored = labels[:, 1:] != IGNORED
    right = output.logits[:, :-1].argmax(-1) == labels[:, 1:]
    print(f"held-out accuracy: {right[scored].float().mean():.1%} of {scored.sum()} tokens")
    for block, patterns in enumerate(output.attentions):
        for head, pattern in enumerate(patterns.unbind(1)):
            previous, induction = (score.mean() for score in head_scores(pattern, ids, labels))
            print(f"head {block}.{head}: previous token {previous:.2f}, induction {induction:.2f}")


def main() -> None:
    folder = (
        Path(sys.argv[1])
        if len(sys.argv) > 1
        else Path(__file__).resolve().parents[3] / "share/toy"
    )
    torch.set_num_threads(1)
    torch.manual_seed(0)
    tokenizer = make_tokenizer()
    model = make_model(tokenizer.get_vocab_size())
    train(model)
    with torch.no_grad():
        report(model)
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))


if __name__ == "__main__":
    main()
