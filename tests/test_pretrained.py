"""A real model from the Hugging Face hub, kept on its ranks."""

import sys
from pathlib import Path

import numpy
import pytest
import torch
from support import ROOT, run

import torchfoo as tfoo

pytestmark = [pytest.mark.integration, pytest.mark.leaves_files]

NAME, PROMPT, ENDING = "distilbert/distilgpt2", "The best way to train is", " on purple ranks"


def test_fine_tuning_distilgpt2_and_generating_from_it():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def load():
        with tfoo.rank_zero_first():
            return AutoModelForCausalLM.from_pretrained(NAME)

    def fine_tune(model, tokens):
        ddp = tfoo.make_ddp(model)
        optimizer = torch.optim.AdamW(model.transformer.h[-2:].parameters(), lr=1e-3)
        for _ in range(6):
            loss = ddp(tokens, labels=tokens).loss
            model.zero_grad()
            loss.backward()
            optimizer.step()
            yield tfoo.all_reduce(loss.item())

    def generate(model):
        tokens = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=3)
        return tfoo.all_gather(tokenizer.decode(tokens[0]))

    tokenizer = AutoTokenizer.from_pretrained(NAME)
    with tfoo.Ranks(2) as ranks:
        model = ranks.keep(load)
        assert PROMPT + ENDING not in ranks.run(generate, model)
        tokens = tokenizer(PROMPT + ENDING, return_tensors="pt").input_ids
        losses = list(ranks.run(fine_tune, model, tokens))
        assert losses[-1] < losses[0] / 4
        assert ranks.run(generate, model) == [PROMPT + ENDING] * 2


def test_lora_gives_the_same_losses_on_one_rank_and_two():
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    def fine_tune(rows):
        torch.manual_seed(0)
        no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
        with tfoo.rank_zero_first():
            model = AutoModelForCausalLM.from_pretrained(NAME, **no_dropout)
        config = LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True)
        ddp = tfoo.make_ddp(get_peft_model(model, config).train())
        optimizer = torch.optim.AdamW([p for p in ddp.parameters() if p.requires_grad], lr=3e-3)
        loader = tfoo.make_loader(rows, 3, shuffle=True)  # uneven shares, and then an empty one
        for tokens in (batch.to(tfoo.current_device()) for _ in range(3) for batch in loader):
            loss = ddp(tokens, labels=tokens).loss * loader.loss_weight
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield tfoo.all_reduce(loss.item())

    rows = torch.arange(1000, 1032).view(4, 8)
    one, two = (list(tfoo.parallelize(size)(fine_tune)(rows)) for size in (1, 2))
    assert two == pytest.approx(one, rel=1e-4)
    assert 3 * one[4] + one[5] < 3 * one[0] + one[1]


def test_the_embedding_example_gives_one_processes_vectors():
    from sentence_transformers import SentenceTransformer

    texts = [f"Sentence {n} is about {'très ' * (n % 7)}small things." for n in range(200)]
    Path("texts.txt").write_text("\n".join(texts), encoding="utf-8")
    command = sys.executable, ROOT / "examples/embed.py", "texts.txt", "vectors.npy"
    assert "200/200" in run(*command, env={"TORCHFOO_WORLD_SIZE": "2"}).stderr
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    numpy.testing.assert_allclose(numpy.load("vectors.npy"), model.encode(texts), atol=1e-5)
