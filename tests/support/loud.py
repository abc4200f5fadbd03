"""Tiny models with one loud token, as real ones have at their first token or at an early delimiter."""

import numpy as np

from tests.support import tiny
from tests.support.language_models import CONTEXT, random_tokens

LOUD_TOKEN = ord("y")  # The built-in texts have it at all kinds of positions.
LOUD_LAYER = 1
LAYERS = 4
_CHANNEL = 5
_NEURON = 7


def tokens_with_loud_ones(*places):
    tokens = [token if token != LOUD_TOKEN else 0 for token in random_tokens(CONTEXT)]
    for place in places:
        tokens[place] = LOUD_TOKEN
    return tokens


def _plant_a_neuron(made, layer, loudness, marker=40, token=LOUD_TOKEN):
    """One channel of the stream tells the loud token from all others, and one neuron reads only that channel."""
    made["model.embed_tokens.weight"][:, _CHANNEL] = 0
    made["model.embed_tokens.weight"][token, _CHANNEL] = marker
    for earlier in range(layer + 1):
        for writer in ("self_attn.o_proj", "mlp.down_proj"):
            made[f"model.layers.{earlier}.{writer}.weight"][_CHANNEL] = 0
    for reader in ("gate", "up"):
        row = made[f"model.layers.{layer}.mlp.{reader}_proj.weight"][_NEURON]
        row[:] = 0
        row[_CHANNEL] = loudness / 4


def in_a_neuron(folder, layer=LOUD_LAYER, loudness=80, marker=40, **settings):
    """The neuron's gate and its value are each about `loudness` times the usual peak, and their product goes into the
    stream."""
    config = tiny.config(num_hidden_layers=LAYERS, **settings)
    return tiny.write_model(folder, config, change=lambda made: _plant_a_neuron(made, layer, loudness, marker))


def cancelling(folder, token):
    """Two loud neurons of that token all but cancel, so the least rounding of either changes what follows it."""

    def plant(made):
        _plant_a_neuron(made, LOUD_LAYER, loudness=2000, token=token)
        at = f"model.layers.{LOUD_LAYER}.mlp"
        for reader, factor in (("gate", 1.37), ("up", 1 / 1.37)):
            made[f"{at}.{reader}_proj.weight"][_NEURON + 1] = factor * made[f"{at}.{reader}_proj.weight"][_NEURON]
        made[f"{at}.down_proj.weight"][:, _NEURON + 1] = -made[f"{at}.down_proj.weight"][:, _NEURON]

    return tiny.write_model(folder, tiny.config(num_hidden_layers=LAYERS), change=plant)


def in_attention(folder):
    """One head's values are loud for that token, which attends only to its own kind."""

    def plant(made):
        _plant_a_neuron(made, LOUD_LAYER, loudness=0)
        at = f"model.layers.{LOUD_LAYER}.self_attn"
        # All heads of the first group look at the token only from the token itself.
        made[f"{at}.k_proj.weight"][[7, 15]] = 0
        made[f"{at}.k_proj.weight"][7, _CHANNEL] = 2
        for head in range(3):
            made[f"{at}.q_proj.weight"][[16 * head + 7, 16 * head + 15]] = 0
            made[f"{at}.q_proj.weight"][16 * head + 7, _CHANNEL] = 2
            made[f"{at}.q_proj.bias"][16 * head + 7] = -5
        made[f"{at}.v_proj.weight"][:16] = 0
        made[f"{at}.v_proj.bias"][:16] = 0
        made[f"{at}.v_proj.weight"][:16, _CHANNEL] = 40

    config = tiny.config("qwen2", num_hidden_layers=LAYERS, rope_theta=1e8)
    return tiny.write_model(folder, config, change=plant)


def in_a_plain_neuron(folder):
    """The same in GPT-2, whose MLP has no gate."""

    def plant(made):
        for name in ("wte.weight", "wpe.weight"):
            made[name] -= made[name].mean(axis=1, keepdims=True)
        made["wte.weight"][LOUD_TOKEN, _CHANNEL] = 400
        reader = made[f"h.{LOUD_LAYER}.mlp.c_fc.weight"]
        reader[:, _NEURON] = 0
        reader[_CHANNEL, _NEURON] = 150
        made[f"h.{LOUD_LAYER}.mlp.c_fc.bias"][_NEURON] = -700
        made[f"h.{LOUD_LAYER}.ln_2.weight"][_CHANNEL] = 1

    config = tiny.config("gpt2", n_layer=LAYERS, tie_word_embeddings=False)
    return tiny.write_model(folder, config, change=plant)


def in_the_embedding(folder, token=LOUD_TOKEN, loudness=20_000):
    def plant(made):
        made["model.embed_tokens.weight"][token] *= loudness

    return tiny.write_model(folder, tiny.config(num_hidden_layers=LAYERS), change=plant)


def before_a_post_norm(folder):
    """In Gemma a norm follows the MLP, so the neuron is loud and the stream is not."""

    def plant(made):
        _plant_a_neuron(made, LOUD_LAYER, loudness=80)
        made["model.embed_tokens.weight"] /= np.sqrt(96)

    config = tiny.config("gemma3_text", head_dim=16, num_hidden_layers=LAYERS, tie_word_embeddings=False)
    return tiny.write_model(folder, config, change=plant)
