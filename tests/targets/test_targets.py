"""The names and specs of chips, and that the real compiler agrees with each spec."""

import pydantic
import pytest

from inlay import InputError, Target, VendorError
from inlay.backends.registry import built_in_targets
from tests.support import tiny
from tests.support.language_models import build


@pytest.mark.parametrize(
    ("name", "soc_model"),
    [("snapdragon-x-elite", 60), ("SM8650", 57), ("sm8650", 57), ("Snapdragon 8+ Gen 1", 42), ("8 Gen 1", 36)],
)
def test_names_and_aliases(name, soc_model):
    assert Target.load(name).soc_model == soc_model


def test_every_name_and_alias_finds_its_own_chip():
    for chip in built_in_targets():
        assert all(Target.load(label) is chip for label in (chip.name, *chip.aliases))


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(InputError, match="nearest are snapdragon-x-elite"):
        Target.load("snapdragon-x-elit")


def test_a_spec_is_frozen():
    with pytest.raises(pydantic.ValidationError):
        Target.load("SM8650").vtcm_mb = 2


def test_a_printed_spec_reads_back_even_from_notepad(tmp_path):
    chip = Target.load("SM8650")
    (tmp_path / "chip.toml").write_text(chip.to_toml(), encoding="utf-8-sig", newline="\r\n")
    assert Target.load(tmp_path / "chip.toml") == chip


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("vtcm_mb = 8", "vtcm = 8", '"vtcm_mb" is missing; "vtcm" is not a setting'),
        ("vtcm_mb = 8", "vtcm_mb = 0", '"vtcm_mb" is 0'),
        ("fp16 = true", "fp16 = yes", "not valid TOML"),
    ],
)
def test_a_bad_spec_names_the_field(old, new, message, tmp_path):
    (tmp_path / "chip.toml").write_text(Target.load("SM8650").to_toml().replace(old, new))
    with pytest.raises(InputError, match=message):
        Target.load(tmp_path / "chip.toml")


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("one"), tiny.config("qwen3", num_hidden_layers=1, head_dim=16))
    (folder / "text.txt").write_text("A few words to calibrate on. " * 4)
    return {"model": folder, "calibration": folder / "text.txt"}


@pytest.mark.parametrize(
    "chip", [chip for chip in built_in_targets() if chip.family == "hexagon"], ids=lambda chip: chip.name
)
@pytest.mark.slow
def test_the_real_compiler_takes_the_whole_decoder_and_confirms_the_spec(chip, one_layer, tmp_path):
    result = build(output=tmp_path / "bundle", target=chip, **one_layer)
    assert result.placement.cpu_nodes == 0
    assert result.bytes.saved_by_sharing > 0


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("change", "message"),
    [({"htp_arch": 75}, "htp_arch 73, where 75 was asked"), ({"soc_model": 9999}, "Qualcomm's compiler.*failed")],
)
def test_a_spec_that_the_compiler_contradicts_gives_no_bundle(change, message, one_layer, tmp_path):
    with pytest.raises(VendorError, match=message):
        build(output=tmp_path / "bundle", target=Target.load("SC8380XP").model_copy(update=change), **one_layer)
    assert not list(tmp_path.iterdir())
