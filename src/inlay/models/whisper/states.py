"""The states of Whisper's decoder."""

from inlay.models.states import StateSpec, StateType, key_value_cache
from inlay.models.whisper import interface
from inlay.models.whisper.config import WhisperConfig


def decoder_states(config: WhisperConfig, dtype: StateType) -> tuple[StateSpec, ...]:
    states: list[StateSpec] = []
    for layer in range(config.decoder_layers):
        states += self_attention_states(config, layer, dtype)
        states += cross_attention_states(config, layer, dtype)
    return tuple(states)


def self_attention_states(config: WhisperConfig, layer: int, dtype: StateType) -> tuple[StateSpec, StateSpec]:
    """The keys and the values of the tokens so far. A token's keys are a column."""
    return key_value_cache(layer, config.decoder_attention_heads, config.decoder_head_size, dtype, "columns")


def cross_attention_states(config: WhisperConfig, layer: int, dtype: StateType) -> tuple[StateSpec, StateSpec]:
    """The keys and the values of a window's sound. The encoder gives each under the name that the decoder reads."""
    heads = config.decoder_attention_heads
    positions = config.max_source_positions
    size = config.decoder_head_size
    keys = interface.cross("k", layer)
    values = interface.cross("v", layer)
    return (
        StateSpec(
            kind="cross_attention",
            input=keys,
            output=keys,
            shape=(1, heads, size, positions),
            dtype=dtype,
            layout="columns",
        ),
        StateSpec(kind="cross_attention", input=values, output=values, shape=(1, heads, positions, size), dtype=dtype),
    )
