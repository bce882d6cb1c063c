"""A real model from the Hugging Face hub, kept on its ranks."""

import pytest
import torch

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
