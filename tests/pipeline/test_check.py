"""`inlay check`, and the pages that it and `inlay verify` write."""

import shutil

import onnx_ir as ir
import pytest

import inlay
from inlay.report.pages import page
from tests.support.commands import cli, cli_json
from tests.support.networks import build, saved, small_cnn, with_cpu_middle

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
HOSTILE = '</g></svg><script>document.title = "ran"</script>"\'\x1b[2J'


@pytest.mark.slow
def test_it_explains_each_node_and_what_build_repairs(tmp_path):
    model = saved(with_cpu_middle, tmp_path)
    report = cli_json("check", model, "--target", "x-elite", "--require-npu", status=1)
    nodes = {node["name"]: node for node in report["nodes"]}
    assert [node["place"] for node in nodes.values()] == ["npu", "cpu", "cpu", "cpu", "cpu", "npu"]
    assert "rank 6: [2, 2, 2, 2, 2, 2]" in nodes["Transpose2"]["reason"]
    assert (nodes["Transpose2"]["repair"], nodes["Asinh4"]["repair"]) == ("rank", None)
    assert [(reason["rule"], len(reason["nodes"])) for reason in report["reasons"]] == [
        ("other_operator", 1),
        ("most_axes", 3),
    ]
    assert (report["partitions"], report["npu_share"]) == (2, 1)
    assert [node["name"] for node in report["after_build"]["fallbacks"]] == ["Asinh4"]
    text = cli("check", model, "--target", "x-elite").stdout
    assert "2 Reshape, 1 Transpose  [most_axes]" in text
    assert "build repairs this (rank)" in text


def test_the_share_counts_multiply_adds(tmp_path):
    def make(s):
        y = s.op("MatMul", s.input([4, 16]), s.weight(16, 16))
        return s.op("Einsum", y, s.weight(16, 6, 8), equation="ab,bcd->dca")

    result = inlay.check(saved(make, tmp_path), target="x-elite", require_npu=True)
    assert (result.npu_share, result.after_build.npu_share, result.passed) == (1 / 4, 1, True)


def test_branches_do_not_multiply_the_partitions(tmp_path):
    def make(s):
        x = s.input([4, 8])
        return s.op("Concat", *(s.op("Relu", s.op("Asinh", s.op(kind, x))) for kind in ("Abs", "Neg", "Exp")), axis=0)

    assert inlay.check(saved(make, tmp_path), target="x-elite").partitions == 2


def test_the_answer_follows_the_chip(tmp_path):
    model = saved(lambda s: s.op("TopK", s.input([4, 9]), [2], outputs=2), tmp_path)
    assert inlay.check(model, target="x-elite").nodes[0].place == "npu"
    assert "snapdragon-8cx-gen-3" in inlay.check(model, target="8cx-gen-3").nodes[0].reason


def test_a_language_model_needs_no_check(model):
    with pytest.raises(inlay.InputError, match="needs no check"):
        inlay.check(model, target="x-elite")


@pytest.fixture(scope="module")
def browser():
    if not BROWSER:
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def tab(browser):
    opened, events = browser.new_page(), []
    opened.on("pageerror", lambda error: events.append(error))
    opened.on("request", lambda request: request.url.startswith("file:") or events.append(request.url))
    yield opened
    assert not events
    opened.close()


@pytest.mark.slow
def test_the_graph_page_at_5000_nodes(tab, tmp_path):
    def make(s):
        y = s.input([4, 8])
        for block in range(1250):
            y = s.op(
                "Add",
                y,
                s.op("Asinh" if block % 500 == 499 else "Erf" if block == 7 else "Abs", s.op("Neg", s.op("Tanh", y))),
            )
        y.producer().name = HOSTILE
        return y

    done = cli("check", saved(make, tmp_path), "--target", "x-elite", "--html", tmp_path / "graph.html")
    assert done.returncode == 0, done.stderr
    tab.goto((tmp_path / "graph.html").as_uri())
    assert [tab.locator(f"#graph g.{place}").count() for place in ("npu", "repaired", "cpu")] == [4997, 1, 2]
    colours = {
        tab.locator(f"#graph g.{place} rect").first.evaluate("e => getComputedStyle(e).stroke")
        for place in ("npu", "repaired", "cpu")
    }
    assert len(colours) == 3
    assert len(set(tab.locator("#graph g").evaluate_all("all => all.map(g => g.getAttribute('transform'))"))) == 5000

    for found in ("1 of 2", "2 of 2"):
        tab.click("button.cpu")
        assert tab.inner_text("#found") == found
    assert "Asinh" in tab.inner_text("#reason")
    assert 0 < tab.locator("g.chosen").bounding_box()["y"] < tab.viewport_size["height"]
    tab.fill("#search", "<script>")
    assert tab.text_content("#name") == f"{HOSTILE} (Add)"
    assert tab.title() != "ran"
    tab.click("#overview", position={"x": 5, "y": 0})
    tab.locator("#graph g").first.click()
    assert tab.inner_text("#name") == "Tanh0 (Tanh)"


@pytest.mark.compiler
def test_the_verify_page_plots_every_layer(tab, tmp_path):
    result = inlay.verify(build(saved(small_cnn, tmp_path)).output)
    (tmp_path / "verify.html").write_text(page(result), encoding="utf-8")
    tab.goto((tmp_path / "verify.html").as_uri())
    assert tab.locator("circle").count() == len(result.layers) > 3
    assert f"{result.outputs[0].sqnr_db:.1f} dB" in tab.inner_text("#outputs")
    assert tab.locator("#layers td").first.inner_text() == result.layers[0].name


@pytest.mark.slow
def test_names_cannot_steer_the_terminal(tmp_path):
    model = ir.load(saved(with_cpu_middle, tmp_path))
    model.graph[4].name = HOSTILE
    ir.save(model, tmp_path / "named.onnx")
    text = cli("check", tmp_path / "named.onnx", "--target", "x-elite").stdout
    assert "\x1b" not in text
    assert "\\x1b[2J" in text
