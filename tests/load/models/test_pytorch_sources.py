"""A live `nn.Module`, and a .pt2 file."""

import json
import pickle
import zipfile

import numpy as np
import pytest

import inlay
from inlay import InputError
from inlay.graph.closeness import sqnr_db
from tests.support.commands import cli_json
from tests.support.lazy import LazyModule
from tests.support.published_models import TARGET, build

torch = LazyModule("torch")
nets = LazyModule("tests.support.pytorch_net")


def inputs(batch=1):
    random = np.random.default_rng(batch)
    return {"image": random.random((batch, 3, 8, 8), np.float32), "extra": random.random((batch, 8), np.float32)}


def expected(batch=1):
    with torch.no_grad():
        return nets.Net().eval()(*map(torch.tensor, inputs(batch).values()))["scores"].numpy()


@pytest.fixture(scope="module")
def pt2(tmp_path_factory):
    path = tmp_path_factory.mktemp("pt2") / "net.pt2"
    batch = {0: torch.export.Dim("batch")}
    example = tuple(map(torch.tensor, inputs(2).values()))
    torch.export.save(torch.export.export(nets.Net().eval(), example, dynamic_shapes=(batch, batch)), path)
    return path


def rewritten(pt2, path, ending, change):
    with zipfile.ZipFile(pt2) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(ending) else old.read(name))
    return path


@pytest.mark.compiler
def test_a_live_module_is_built_verified_and_left_as_it_was(tmp_path):
    module = nets.Net()
    example = (*map(torch.tensor, inputs().values()), 2.0)
    result = build(module, tmp_path / "bundle", example_inputs=example)
    assert (result.placement.cpu_nodes, module.training, module.stem[1].num_batches_tracked) == (0, True, 0)
    with inlay.Session(tmp_path / "bundle") as session:
        assert sqnr_db(session.run(inputs())["scores"], expected()) > 45
    np.savez(tmp_path / "samples.npz", **inputs(8))
    assert cli_json("verify", tmp_path / "bundle", "--input", tmp_path / "samples.npz")["verdict"] == "good"
    assert "stem.0/Conv" in {node.name for node in inlay.check(module, target=TARGET, example_inputs=inputs()).nodes}


@pytest.mark.slow
def test_a_module_that_cannot_be_exported_is_explained(tmp_path):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x + 1 if x.sum() > 0 else x

    class Noisy(torch.nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    for module, example, words in (
        (nets.Net(), None, "pass example_inputs"),
        (nets.Net(), torch.ones(3), "do not fit Net.forward"),
        (nets.Net(), (torch.ones(3), torch.ones(3)), "does not run in PyTorch"),
        (Branching(), torch.ones(3), "cannot export Branching"),
        (Noisy(), torch.ones(30), 'another "output" than in PyTorch'),
    ):
        with pytest.raises(InputError, match=words):
            build(module, tmp_path / "bundle", example_inputs=example)
    assert not (tmp_path / "bundle").exists()


@pytest.mark.slow
def test_a_pt2_file_is_built_and_none_of_its_pickles_or_code_is_run(pt2, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    def with_code(content):
        return json.dumps(json.loads(content) | {"guards_code": [f"open({str(tmp_path / 'ran')!r}, 'w')"]})

    trapped = rewritten(pt2, tmp_path / "pickled.pt2", "sample_inputs/model.pt", lambda _: pickle.dumps(Trap()))
    file = rewritten(trapped, tmp_path / "net.pt2", "models/model.json", with_code)
    with pytest.raises(InputError, match="add --shape image=1,3,8,8"):
        build(file, tmp_path / "bundle")
    assert build(file, tmp_path / "bundle", shape="image=3,3,8,8").placement.cpu_nodes == 0
    with inlay.Session(tmp_path / "bundle") as session:
        assert sqnr_db(session.run(inputs(3))["output_0"], expected(3)) > 45
    assert "stem.0/Conv" in {node.name for node in inlay.check(file, target=TARGET, shape="image=1,3,8,8").nodes}
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "old", "new", "words"),
    [
        ("weights_config.json", b'"use_pickle": false', b'"use_pickle": true', "is a pickle"),
        ("models/model.json", b"torch.ops.aten.relu.default", b"torch.os.getcwd", 'calls "torch.os.getcwd"'),
        ("models/model.json", b'"graph_module"', b'"other"', "cannot load net.pt2"),
    ],
)
def test_a_pt2_file_that_needs_more_than_tensors_is_refused(ending, old, new, words, pt2, tmp_path):
    file = rewritten(pt2, tmp_path / "net.pt2", ending, lambda content: content.replace(old, new))
    with pytest.raises(InputError, match=words):
        build(file, tmp_path / "bundle")


def test_a_pickled_checkpoint_is_named_as_one(tmp_path):
    for is_zipped in (True, False):
        torch.save(nets.Net().state_dict(), tmp_path / "net.pth", _use_new_zipfile_serialization=is_zipped)
        with pytest.raises(InputError, match="pickled PyTorch file"):
            build(tmp_path / "net.pth", tmp_path / "bundle")
