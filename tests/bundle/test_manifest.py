"""The manifest: what a later release adds to it survives, format 1 migrates, and every file's role is recorded."""

import copy
import functools
import itertools
import json
import shutil

import pytest

import inlay
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import FORMAT
from inlay.bundle.pending import PendingBundle
from inlay.pipeline.compile import compile_bundle
from inlay.pipeline.export import export
from inlay.tasklib.generation.settings import SamplingDefaults
from tests.support.folders import edit_json
from tests.support.stored_bundles import NETWORKS, STORED
from tests.support.vendors import needs_micro

# Tables that are keyed by name, in which a new key would be a new entry and not a new field.
TABLES = {
    "files",
    "models",
    "components",
    "contexts",
    "shorter_contexts",
    "tools",
    "operators",
    "rewrites",
    "repair_costs",
    "origins",
    "fixed",
    "memory",
}
KINDS = ["llm-npu-8-bits", "onnx-staged", pytest.param("ethos-u", marks=needs_micro)]


def records(node, path=()):
    """Every record of the document, at any depth, with the keys that lead to it."""
    if isinstance(node, dict) and (not path or path[-1] not in TABLES):
        yield path, node
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for key, child in list(children):
        yield from records(child, (*path, key))


def add_a_field_to_every_record(document):
    for path, record in list(records(document)):
        record[f"later {path}"] = True


def later_fields(bundle):
    document = json.loads((bundle / "inlay.json").read_text())
    return {key for _, record in records(document) for key in record if key.startswith("later ")}


def without(fields, *words):
    return {field for field in fields if not any(f"'{word}" in field for word in words)}


def verify(bundle, name):
    sources = STORED / "format-1/sources"
    if name not in NETWORKS:
        return inlay.verify(bundle, reference=sources / "llm", tokens=20, on="cpu")
    return inlay.verify(bundle, reference=sources / NETWORKS[name], on="cpu")


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("version", [1, FORMAT])
@pytest.mark.parametrize("name", KINDS)
def test_fields_of_a_later_release_survive_at_any_depth(name, version, tmp_path):
    bundle = shutil.copytree(STORED / "format-1" / name, tmp_path / "bundle")
    if version == FORMAT:
        compile_bundle(bundle)
    edit_json(bundle / "inlay.json", lambda manifest: manifest["recipe"].update(cut={"at": []}))
    edit_json(bundle / "inlay.json", add_a_field_to_every_record)
    added = later_fields(bundle)
    assert json.loads((bundle / "inlay.json").read_text())["format"] == version
    assert max(field.count(",") for field in added) >= 3

    export(bundle, tmp_path / "app", "device")
    assert later_fields(tmp_path / "app") == without(added, "portable/")
    # A command that writes a record anew drops what was said of the earlier one.
    verify(bundle, name)
    assert later_fields(bundle) == without(added, "verified", "judgement")
    compile_bundle(bundle)
    assert later_fields(bundle) >= without(added, "verified", "judgement", "compiled", "placement", "estimate")


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", KINDS)
def test_a_migrated_manifest_is_the_one_that_a_build_writes_today(name, tmp_path):
    stored = Bundle.open(STORED / "format-1" / name)
    source = STORED / "format-1/sources" / NETWORKS.get(name, "llm")
    data = source.with_suffix(".npz") if name in NETWORKS else None
    options = {"calibration": data} if data else {"draft_length": 0}  # Format 1 had no drafts.
    inlay.build(source, recipe=stored.folder / "recipe.toml", output=tmp_path / "bundle", **options)

    def shape(manifest):
        components = [
            (
                key,
                each.stages,
                each.input_specs,
                [spec.integers for spec in each.input_specs],
                each.outputs,
                each.vendor,
            )
            for key, each in manifest.components.items()
        ]
        roles = {key: file.role for key, file in manifest.files.items()}
        roles.setdefault("portable/quantization.json", "portable")  # A decoder has had it only since.
        added_since = {
            "draft_length": 0,
            "short_factors_end": None,
            "adapter_sha256": None,
            "photos": None,
            "sampling": SamplingDefaults().model_dump(mode="json"),
        }
        task = added_since | json.loads(manifest.task.model_dump_json())
        task["contexts"] = {length: {"draft": []} | each for length, each in task.get("contexts", {}).items()}
        task["states"] = [{"window": None} | state for state in task.get("states", [])]
        changes = manifest.changes.model_dump(exclude={"candidates"})  # Format 1 did not record them.
        return task, components, manifest.models, changes, roles

    # Which stages share a binary is settled on compiling.
    compile_bundle(again := shutil.copytree(stored.folder, tmp_path / "again"))
    assert shape(Bundle.open(again).manifest) == shape(Bundle.open(tmp_path / "bundle").manifest)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llm-npu-8-bits", "onnx-staged"])
def test_any_damage_to_a_format_1_manifest_is_an_input_error(name, tmp_path):
    whole = json.loads((STORED / "format-1" / name / "inlay.json").read_text())
    refused = 0
    for path, record in records(whole):
        for key, junk in itertools.product(record, (None, 7, "x", [], {}, [[]])):
            damaged = copy.deepcopy(whole)
            functools.reduce(lambda node, step: node[step], path, damaged)[key] = junk
            (tmp_path / "inlay.json").write_text(json.dumps(damaged))
            try:
                Bundle.open(tmp_path)
            except inlay.InputError:
                refused += 1
    assert refused > 200


def test_a_role_does_not_follow_from_a_name(tmp_path):
    pending = PendingBundle(tmp_path, tmp_path)
    roles = {"particles.txt": "host", "npu_notes.h": "config", "portable/x": "compiled"}
    for name, role in roles.items():
        pending.add(name, role).touch()
    sealed = pending.seal(Bundle.open(STORED / "format-1/neutron").manifest)
    assert {name: file.role for name, file in sealed.files.items()} == roles
