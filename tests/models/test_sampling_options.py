"""The limits of the sampling options."""

import types

import numpy as np
import pytest

from inlay import InputError
from inlay.models.sampling_options import SamplingOptions


@pytest.mark.parametrize(
    ("name", "value", "next_step"),
    [
        ("max_tokens", 0, "give a whole number, 1 or more"),
        ("max_tokens", 2.0, "give a whole number, 1 or more"),
        ("max_tokens", True, "give a whole number, 1 or more"),
        ("temperature", "1", "give a number from 0 to 100"),
        ("temperature", True, "give a number from 0 to 100"),
        ("temperature", float("nan"), "give a number from 0 to 100"),
        ("top_p", 1.5, "give a number from 0 to 1"),
        ("presence_penalty", -3, "give a number from -2 to 2"),
        ("logprobs", 3, "give True, and a number as top_logprobs"),
        ("logit_bias", {"1": 1}, "map token ids to numbers from -100 to 100"),
        ("logit_bias", {1: 101}, "map token ids to numbers from -100 to 100"),
        ("stop", ["a"] * 17, "give up to 16 texts of up to 256 characters"),
        ("stop", "a" * 257, "give up to 16 texts of up to 256 characters"),
        ("stop", b"a", "give up to 16 texts of up to 256 characters"),
    ],
)
def test_a_bad_value_is_named_with_what_would_do(name, value, next_step):
    with pytest.raises(InputError) as refusal:
        SamplingOptions(**{name: value})
    assert (refusal.value.cause, refusal.value.next_step) == (f"{name} is {repr(value)[:60]}.", next_step)


def test_numpys_numbers_and_any_mapping_will_do():
    options = SamplingOptions(
        max_tokens=np.int64(3),
        temperature=np.float32(0.5),
        top_p=1,
        seed=-(2**70),
        logit_bias=types.MappingProxyType({np.int32(4): np.int64(-100)}),
        stop=("a", "b"),
    )
    given = options.model_dump(exclude_none=True, exclude={"logit_bias"})
    assert given == {"max_tokens": 3, "temperature": 0.5, "top_p": 1, "seed": -(2**70), "stop": ("a", "b")}
    assert options.logit_bias == {4: -100}
