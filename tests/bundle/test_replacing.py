"""No command replaces another bundle, or a file that the user has edited."""

import json
import shutil

import pytest

import inlay
from inlay.pipeline.compile import compile_bundle
from inlay.pipeline.export import export
from tests.support import networks
from tests.support.folders import edit_json, snapshot
from tests.support.language_models import build
from tests.support.vendors import needs_micro


@pytest.fixture(scope="module")
def another(tmp_path_factory):
    """The bundle of another model than the `network` fixture's, though their files have the same names."""
    model = networks.saved(networks.perceptron, tmp_path_factory.mktemp("another"), seed=3)
    return networks.build(model, output=model.with_name("another")).output


def append(path, text):
    path.write_text(path.read_text() + text)


@pytest.mark.parametrize("is_damaged", [False, True])
def test_an_export_replaces_no_bundle(network, another, is_damaged, tmp_path):
    for bundle in (network[0], another):
        there = shutil.copytree(bundle, tmp_path / "there", dirs_exist_ok=True)
        if is_damaged:
            (there / "inlay.json").write_text("{")
        before = snapshot(there)
        with pytest.raises(inlay.InputError, match="is a bundle of its own"):
            export(network[0], there, "cpu")
        assert snapshot(there) == before


@pytest.mark.slow
def test_an_export_replaces_only_that_of_the_same_model(another, tmp_path):
    model = networks.saved(networks.perceptron, tmp_path)
    bundle, app = networks.build(model).output, tmp_path / "app"
    export(bundle, app, "cpu")
    before = snapshot(app)
    with pytest.raises(inlay.InputError, match="export of another model"):
        export(another, app, "cpu")
    assert snapshot(app) == before

    export(shutil.copytree(bundle, tmp_path / "moved"), app, "cpu")
    export(bundle, app, "cpu")
    networks.build(networks.saved(networks.perceptron, tmp_path, seed=9))  # as after more training
    export(bundle, app, "cpu")
    assert snapshot(app)["portable/weights.data"] != before["portable/weights.data"]


@pytest.mark.slow
def test_a_build_names_the_other_model_whose_bundle_it_replaces(another, tmp_path):
    there = shutil.copytree(another, tmp_path / "there")
    model = networks.saved(networks.perceptron, tmp_path)
    (warning,) = networks.build(model, output=there).warnings
    assert "held a bundle of" in warning
    assert networks.build(model, output=there).warnings == ()


def set_top_k(folder):
    edit_json(folder / "genai_config.json", lambda config: config["search"].update(top_k=7))


def test_edits_to_an_export_are_named_and_kept(bundle, tmp_path):
    app = tmp_path / "app"
    export(bundle, app, "cpu")
    set_top_k(app)
    append(app / "tokenizer_config.json", "\n")
    before = snapshot(app)
    with pytest.raises(inlay.InputError, match=r"changes to genai_config\.json, tokenizer_config\.json in"):
        export(bundle, app, "cpu")
    assert snapshot(app) == before


@pytest.mark.slow
def test_edits_that_came_from_the_bundle_are_no_obstacle(bundle, tmp_path):
    set_top_k(bundle)
    compile_bundle(bundle)
    for _ in range(2):
        export(bundle, tmp_path / "app", "cpu")
    assert json.loads((tmp_path / "app/genai_config.json").read_text())["search"]["top_k"] == 7


@pytest.mark.slow
@pytest.mark.parametrize("compiles", [0, 2])
def test_a_build_loses_no_edit_even_after_a_compile_has_carried_it_over(model, bundle, compiles):
    set_top_k(bundle)
    for _ in range(compiles):
        compile_bundle(bundle)
    before = snapshot(bundle)
    with pytest.raises(inlay.InputError, match=r"changes to genai_config\.json"):
        build(model, bundle)
    assert snapshot(bundle) == before
    (bundle / "genai_config.json").unlink()
    assert build(model, bundle).verdict == "good"


@pytest.mark.slow
def test_an_edited_recipe_is_kept_or_followed(network, tmp_path):
    bundle = shutil.copytree(network[0], tmp_path / "bundle")
    recipe = bundle / "recipe.toml"
    recipe.write_text(edited := recipe.read_text().replace("w8a16", "w8a8"))
    assert compile_bundle(bundle).warnings == ()
    assert "recipe.toml has your changes" in compile_bundle(bundle, "SM8650").warnings[0]
    assert recipe.read_text() == edited
    assert inlay.build(recipe=recipe, output=bundle).precision == "w8a8"
    assert compile_bundle(bundle, "SM8650").warnings == ()


@pytest.mark.slow
@needs_micro
def test_an_edited_firmware_test_is_not_replaced(tmp_path):
    model = networks.saved(networks.small_cnn, tmp_path)
    bundle = networks.build(model, target="imxrt700", precision="w8a8").output
    export(bundle, tmp_path / "firmware", "device")
    append(tmp_path / "firmware/model_model_test.cc", "// for my board\n")
    with pytest.raises(inlay.InputError, match=r"changes to model_model_test\.cc"):
        export(bundle, tmp_path / "firmware", "device")


def test_compile_advises_no_option_that_it_lacks(network, tmp_path):
    bundle = shutil.copytree(network[0], tmp_path / "bundle")
    (bundle / "notes.txt").touch()
    with pytest.raises(inlay.InputError, match=r"notes\.txt") as refusal:
        compile_bundle(bundle)
    assert "-o" not in refusal.value.next_step
