"""Hooks, plugin loading, and the order of passes."""

import sys

import pytest

from helpers import ROOT, write

MODEL = ROOT / "examples/shift.onnxtxt"


def plugin(path, **hooks):
    """A plugin whose passes print their names. Each keyword is a stage, with `name` or `name(options)` for each."""
    lines = ["from gerewrite import graph_pass, hookimpl"]
    for stage, passes in hooks.items():
        names = [each.partition("(")[0] for each in passes]
        for name, each in zip(names, passes, strict=True):
            lines += [f"@graph_pass{each.removeprefix(name)}", f"def {name}(graph): print('ran {path.stem}:{name}')"]
        lines += ["@hookimpl", f"def run_custom_pass_{stage}(): return [{', '.join(names)}]"]
    return write(path, "\n".join(lines))


def ran(outcome):
    assert outcome.status == 0, outcome.err
    return [line.split()[1] for line in outcome.out.splitlines() if line.startswith("ran ")]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Register a module in `tmp_path` under the entry-point group, as pip would."""
    monkeypatch.syspath_prepend(tmp_path)

    def register(path):
        info = tmp_path / f"{path.stem}-1.dist-info"
        info.mkdir()
        write(info / "METADATA", f"Metadata-Version: 2.1\nName: {path.stem}\nVersion: 1")
        write(info / "entry_points.txt", f"[gerewrite]\n{path.stem} = {path.stem}")
        monkeypatch.delitem(sys.modules, path.stem, raising=False)

    return register


def test_order_is_stage_then_constraints_then_plugin_then_returned(cli, tmp_path):
    plugin(tmp_path / "zed.py", before_infer_shape=["z2", "z1(before='a1')"])
    plugin(tmp_path / "ace.py", after_builtin_fusion=["late"], before_infer_shape=["a3", "a2", "a1"])
    names = ["late", "a1", "a2", "a3", "z1", "z2"]
    outcome = cli("apply", MODEL, "--plugin", "zed.py", "--plugin", "ace.py", "--pass", *names, "-o", "o.onnx")
    assert ran(outcome) == ["ace:a3", "ace:a2", "zed:z2", "zed:z1", "ace:a1", "ace:late"]


def test_constraints_in_a_cycle_are_named(cli, tmp_path):
    plugin(tmp_path / "p.py", before_infer_shape=["a(after='b')", "b(after=['a'])"])
    outcome = cli("apply", MODEL, "--plugin", "p.py", "--pass", "a", "--pass", "b", "-o", "o.onnx")
    assert outcome.status == 2
    assert "a -> b -> a" in outcome.err


def test_a_given_plugin_shadows_an_installed_one(cli, tmp_path):
    plugin(tmp_path / "mine.py", after_infer_shape=["insert_abs"])
    outcome = cli("apply", MODEL, "--plugin", "mine.py", "--pass", "insert_abs", "-o", "o.onnx")
    assert ran(outcome) == ["mine:insert_abs"]
    assert "shadows the installed pass gerewrite_passes:insert_abs" in outcome.err
    assert "Abs" not in cli("info", "o.onnx", "--json").json["ops"]


def test_two_installed_passes_of_one_name(cli, tmp_path, install):
    for name in ("one", "two"):
        install(plugin(tmp_path / f"{name}.py", before_infer_shape=["same"]))
    outcome = cli("apply", MODEL, "--pass", "same", "-o", "o.onnx")
    assert outcome.status == 2
    assert "one:same or two:same" in outcome.err
    assert ran(cli("apply", MODEL, "--pass", "two:same", "-o", "o.onnx")) == ["two:same"]
    assert "one:same" in cli("passes").out


def test_a_broken_installed_plugin_is_named_and_stops_nothing(cli, tmp_path, install):
    install(write(tmp_path / "rotten.py", "import no_such_module"))
    outcome = cli("apply", MODEL, "--pass", "insert_abs", "-o", "o.onnx")
    assert outcome.status == 0
    assert "'rotten' does not load: ModuleNotFoundError" in outcome.err
    assert list(cli("passes", "--json").json["broken_plugins"]) == ["rotten"]
    assert cli("info", MODEL).err == ""


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "@hookimpl\ndef run_custom_pass_before_infershape(): ...",
            "did you mean 'run_custom_pass_before_infer_shape'",
        ),
        ("def run_custom_pass_after_infer_shape(): ...", "needs the decorator @hookimpl"),
        ("@hookimpl\ndef run_custom_pass_after_infer_shape(): return [len]", "decorate it with @graph_pass"),
        ("@hookimpl\ndef run_custom_pass_after_infer_shape(graph): ...", "graph"),
        ("@graph_pass\ndef mine(graph): ...", "no hook returns it"),
        ("op.Abz", "did you mean 'Abs'"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit(0)", "SystemExit"),
    ],
)
def test_mistakes_in_a_plugin(cli, tmp_path, source, message):
    write(tmp_path / "p.py", f"from gerewrite import *\n{source}")
    outcome = cli("apply", MODEL, "--plugin", "p.py", "--pass", "mine", "-o", "o.onnx")
    assert outcome.status == 2
    assert message in outcome.err
    assert "p.py" in outcome.err


def test_a_misspelt_pass(cli):
    assert "did you mean 'insert_abs'" in cli("apply", MODEL, "--pass", "insert-abs", "-o", "o.onnx").err


def test_only_the_plugins_own_frames_are_shown(cli, tmp_path):
    path = plugin(tmp_path / "p.py", before_infer_shape=["mine"])
    write(path, path.read_text().replace("print(", "graph.value("))
    outcome = cli("apply", MODEL, "--plugin", "p.py", "--pass", "mine", "-o", "o.onnx")
    assert outcome.status == 1
    assert [line.strip() for line in outcome.err.splitlines() if "File" in line] == ['File "p.py", line 3, in mine']
    assert not (tmp_path / "o.onnx").exists()


def test_options_and_prints_with_json(cli, tmp_path):
    path = plugin(tmp_path / "插件 1.py", after_infer_shape=["mine"])
    source = path.read_text(encoding="utf-8").replace(
        "(graph): print(", "(graph, context): print(context.options['k'], context.stage, "
    )
    path.write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    outcome = cli("apply", MODEL, "--plugin", path, "--pass", "mine", "--option", "k=a=b", "-o", "o.onnx", "--json")
    assert "a=b after_infer_shape" in outcome.err
    assert outcome.json["passes"][0]["matched"] == 0


def test_a_pass_that_matches_nothing(cli, tmp_path):
    command = ("apply", MODEL, "--pass", "remove_abs", "-o", "o.onnx")
    assert cli(*command, "--require-match").status == 1
    assert not (tmp_path / "o.onnx").exists()
    outcome = cli(*command)
    assert (outcome.status, "matched nothing" in outcome.out) == (0, True)


def marked(path, options, *names):
    plugin(path, before_infer_shape=names)
    return write(path, path.read_text().replace("@hookimpl", f"@hookimpl({options})"))


def test_tryfirst_and_trylast_work_across_plugins_and_ties_go_by_name(cli, tmp_path):
    marks = {"a": "trylast=True", "b": "trylast=True", "c": "", "d": "", "e": "tryfirst=True", "f": "tryfirst=True"}
    options = [part for name in "dafbec" for part in ("--plugin", marked(tmp_path / f"{name}.py", marks[name], name))]
    outcome = cli("apply", MODEL, *options, "--pass", *marks, "-o", "o.onnx")
    assert ran(outcome) == ["e:e", "f:f", "c:c", "d:d", "a:a", "b:b"]


WRAPPERS = {
    "wrapper": "results = yield\n    return edited(results)",
    "hookwrapper": "outcome = yield\n    outcome.force_result(edited(outcome.get_result()))",
}


def wrapper(path, kind, edited):
    return write(
        path,
        "from gerewrite import graph_pass, hookimpl\n"
        "@graph_pass\ndef extra(graph): print('ran wrap:extra')\n"
        f"def edited(results): return {edited}\n"
        f"@hookimpl({kind}=True)\ndef run_custom_pass_before_infer_shape():\n    {WRAPPERS[kind]}\n",
    )


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapper_drops_reorders_and_adds_to_the_passes_of_others(cli, tmp_path, install, kind):
    install(plugin(tmp_path / "one.py", before_infer_shape=["kept", "dropped"]))
    plugin(tmp_path / "two.py", before_infer_shape=["other"])
    edited = "[[extra], *([p for p in passes if p.name != 'dropped'] for passes in reversed(results))]"
    plugins = ("--plugin", wrapper(tmp_path / "wrap.py", kind, edited), "--plugin", "two.py")
    assert ran(cli("optimize", MODEL, *plugins, "-o", "o.onnx")) == ["wrap:extra", "two:other", "one:kept"]
    owners = {each["name"]: each["plugin"] for each in cli("passes", *plugins, "--json").json["passes"]}
    assert [owners.get(name) for name in ("extra", "other", "kept", "dropped")] == ["wrap", "two", "one", None]


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_failure_is_blamed_on_its_own_plugin_and_not_on_a_wrapper(cli, tmp_path, install, kind):
    source = "from gerewrite import hookimpl\n@hookimpl\ndef run_custom_pass_before_infer_shape(): 1 / 0"
    install(write(tmp_path / "rotten.py", source))
    outcome = cli("passes", "--plugin", wrapper(tmp_path / "wrap.py", kind, "results"), "--json")
    assert outcome.json["broken_plugins"] == {"rotten": "ZeroDivisionError: division by zero"}
    assert "wrap.py" not in outcome.err
    outcome = cli("passes", "--plugin", wrapper(tmp_path / "wrap.py", kind, "None"))
    assert outcome.status == 2
    assert "wrap.py does not load: the wrapper" in outcome.err


def test_hidden_files_in_a_folder_are_no_plugins(cli, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/a.py").write_bytes((ROOT / "examples/abs_plugin.py").read_bytes())
    (tmp_path / "mine/._a.py").write_bytes(b"\0\5\x16\7")
    outcome = cli("passes", "--plugin", "mine")
    assert (outcome.status, "abs_before_add" in outcome.out) == (0, True)
