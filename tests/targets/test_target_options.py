"""`--target`, `--without` and `check --target`, from the command line."""

import onnx
import pytest

from helpers import parse, write

MODEL = """g (float[N,4] x) => (float[N,4] y) {
    [smooth] a = Swish(x)
    [error] b = Erf(a)
    [other] c = com.microsoft.Gelu(b)
    y = Relu(c)
}"""


@pytest.fixture(autouse=True)
def model(tmp_path):
    onnx.save(parse(MODEL, opset=24, ir=10, imports=', "com.microsoft": 1'), tmp_path / "in.onnx")


def unsupported(outcome):
    return {entry["node"]: entry["mended"] for entry in outcome.json["unsupported"]}


def test_check_lists_the_nodes_and_says_which_optimize_mends(cli, tmp_path):
    outcome = cli("check", "in.onnx", "--without", "Swish", "--without", "Erf", "--json")
    assert (outcome.status, unsupported(outcome)["smooth"], unsupported(outcome)["error"]) == (1, True, False)
    assert {"node", "type", "reason"} <= outcome.json["unsupported"][0].keys()
    refused = cli("optimize", "in.onnx", "-o", "out.onnx", "--without", "Swish,Erf", "--json")
    assert (refused.status, list(unsupported(refused))) == (1, ["error"])
    assert not (tmp_path / "out.onnx").exists()


def test_check_passes_what_optimize_has_written(cli, tmp_path):
    write(tmp_path / "npu.toml", 'without = ["Swish"]')
    assert cli("check", "in.onnx", "--target", "npu.toml").status == 1
    for command in (["optimize", "in.onnx", "-o"], ["apply", "in.onnx", "-o"], ["convert", "in.onnx"]):
        assert cli(*command, "out.onnx", "--target", "npu.toml").status == 0
        outcome = cli("check", "out.onnx", "--target", "npu.toml", "--json")
        assert (outcome.status, outcome.json["unsupported"]) == (0, [])
        (tmp_path / "out.onnx").unlink()


@pytest.mark.parametrize(
    ("content", "refused"),
    [
        ('without = ["com.microsoft"]', {"other"}),
        ('without = "Gelu"', {"other"}),
        ('without = ["ai.onnx::Gelu"]', set()),
        ('operators = ["Swish", "Erf", "Gelu", "Relu"]', {"other"}),
        ('operators = ["Erf", "com.microsoft::Gelu", "Relu"]', {"smooth"}),
        ('operators = ["ai.onnx", "com.microsoft"]\nopset = 25', set()),
        ("opset = 23", {"", "smooth"}),
        ('base = "onnxruntime"\nmax_rank = 2', set()),
        ('base = "ascend"', {"", "smooth", "error", "other", "y"}),
        ('base = "ascend"\ncustom_operators = ["com.microsoft::Gelu"]', {"", "smooth", "error", "y"}),
        ("max_rank = 1", {"smooth", "error", "other", "y"}),
    ],
)
def test_what_a_target_file_refuses(cli, tmp_path, content, refused):
    write(tmp_path / "npu.toml", content)
    outcome = cli("check", "in.onnx", "--target", "npu.toml", "--json")
    assert (outcome.status, set(unsupported(outcome))) == (int(bool(refused)), refused)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_target_file_as_windows_saves_it_is_found_from_the_recipe(cli, tmp_path, encoding):
    folder = tmp_path / "板 卡"
    folder.mkdir()
    (folder / "NPU.TOML").write_bytes('# 芯片\r\nwithout = ["Swish"]\r\n'.encode(encoding))
    write(folder / "recipe.toml", 'target = "NPU.TOML"')
    assert unsupported(cli("check", "in.onnx", "--recipe", folder / "recipe.toml", "--json")) == {"smooth": True}


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("opsets = 13", [], "npu.toml: a target has no key 'opsets'; did you mean 'opset'?"),
        ('opset = "13"', [], "npu.toml: 'opset' must be a whole number"),
        ("max_rank = 0", [], "npu.toml: 'max_rank' must be at least 1"),
        ("without = [Erf]", [], "npu.toml: it is not valid TOML"),
        ('base = "onxruntime"', [], "did you mean 'onnxruntime'?"),
        ('without = ["erf"]', [], "did you mean 'Erf'?"),
        ("", ["--without", "com.microsof"], "did you mean 'com.microsoft'?"),
        ("", ["--without", "::Erf"], "did you mean 'Erf'?"),
        ("", ["--approximate", "Erff"], "did you mean 'Erf'?"),
        ("opset = 13", ["--opset", "17"], "takes at most 13"),
        ("", ["--soc-version", "Ascend310P3"], "has no chips"),
        ("", ["--target", "missing.toml"], "missing.toml"),
        ("", ["--target", "asend"], "did you mean 'ascend'?"),
    ],
)
def test_a_slip_is_an_error_that_names_its_cause(cli, tmp_path, content, flags, message):
    write(tmp_path / "npu.toml", content)
    outcome = cli("optimize", "in.onnx", "-o", "out.onnx", "--target", "npu.toml", *flags)
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err


def test_a_plugin_adds_a_target_whose_note_names_the_result(cli, tmp_path):
    write(
        tmp_path / "board.py",
        """
        from gerewrite import Target, hookimpl

        @hookimpl
        def add_targets():
            return [Target("board", "A board", without=["Swish"], notes=lambda graph, context: "flash MODEL.onnx")]
        """,
    )
    outcome = cli("optimize", "in.onnx", "-o", "my out.onnx", "--plugin", "board.py", "--target", "board")
    assert (outcome.status, outcome.err) == (0, "")
    assert outcome.out.endswith("flash 'my out.onnx'\n")
    assert "board" in [each["name"] for each in cli("targets", "--plugin", "board.py", "--json").json["targets"]]


def test_a_node_in_the_way_of_the_opset_hides_no_other(cli, tmp_path):
    text = "g (float[1,1,4,4] x, float[1,2,2,2] grid) => (float[1,1,2,2] y) { a = GridSample(x, grid) y = Gelu(a) }"
    onnx.save(parse(text, opset=20, ir=9), tmp_path / "in.onnx")
    options = ("--opset", "13", "--without", "Erf", "--json")
    refused = cli("optimize", "in.onnx", "-o", "out.onnx", *options)
    assert {entry["type"] for entry in refused.json["unsupported"]} == {"GridSample", "Erf", "opset"}
    assert unsupported(cli("check", "in.onnx", *options)) == {"": False, "a": False, "y": False}


def test_a_dtype_is_refused_between_two_casts(cli, tmp_path):
    onnx.save(parse("g (float[N] x) => (float[N] y) { i = Cast<to = 7>(x) y = Cast<to = 1>(i) }"), tmp_path / "in.onnx")
    assert unsupported(cli("check", "in.onnx", "--without", "int64", "--json")) == {"y": False}
