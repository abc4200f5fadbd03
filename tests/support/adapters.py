"""Adapters that `peft` writes, and the logits of its models."""

import pytest

from tests.support.logits import TOKENS


def trained(base, folder, vocab_size=None, **options):
    """Save an adapter whose every parameter has moved. Returns `peft`'s model."""
    peft, torch, transformers = map(pytest.importorskip, ("peft", "torch", "transformers"))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()
    for parameter in filter(lambda each: each.requires_grad, model.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def logits_of(model):
    import torch

    return model(torch.tensor([TOKENS])).logits[0].detach().numpy()
