"""No command damages a file: not another model's weights, not what the run reads, and not when it is killed."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite import WriteError
from gerewrite.files import output_files, wire
from helpers import build, parse, run, write

SIZE = 8192
ONES = np.ones(SIZE, np.float32)
PLUGIN = """
    import os
    import gerewrite

    @gerewrite.graph_pass
    def mine(graph):
        {body}

    @gerewrite.hookimpl
    def run_custom_pass_before_infer_shape():
        return [mine]

    {top}
"""


def plugin(body="pass", top=""):
    return write("plugin.py", PLUGIN.format(body=body, top=top))


def scaling(path, factor, location=None):
    """Save y = x * factor, with its weight in a file of its own."""
    path = Path(path)
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".air":
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(wire, "MAX_MESSAGE", 10_000)
            build("ge", lambda x: x * x.graph.add_const(ONES * factor, "w"), f"float32[{SIZE}]").save(path)
        return path
    proto = parse(f"g (float[{SIZE}] x0) => (float[{SIZE}] y) {{ y = Mul(x0, w) }}")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(ONES * factor, "w"))
    onnx.save(proto, path, save_as_external_data=True, location=location or f"{path.stem}.bin")
    return path


def factor_of(path):
    if Path(path).suffix == ".onnx":
        return run(path, x0=ONES)[0][0]
    return gerewrite.load(path).graph.value("w").const[0]


def names_in(folder):
    return [path.name for path in Path(folder).iterdir()]


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.parametrize("suffix", [".onnx", ".air"])
@pytest.mark.parametrize("keep", [os.rename, shutil.copy, os.link])
@pytest.mark.parametrize("stem", ["out", "输出 1"])
def test_the_weights_of_a_model_under_another_name_stay(cli, suffix, keep, stem):
    out = stem + suffix
    for factor in (2, 3, 4):
        assert cli("convert", scaling(f"in/{factor}{suffix}", factor), out).status == 0
        keep(out, f"kept{factor}{suffix}")
    assert [factor_of(f"kept{factor}{suffix}") for factor in (2, 3, 4)] == [2, 3, 4]


def test_a_file_that_only_has_the_name_stays(cli):
    write("out.onnx.data", "someone's")
    for factor in (2, 3):
        outcome = cli("convert", scaling(f"in/{factor}.onnx", factor), "out.onnx")
        assert factor_of("out.onnx") == factor
        assert "another model may rely on the name out.onnx.data" in outcome.err
    assert Path("out.onnx.data").read_text() == "someone's"


@pytest.mark.parametrize("suffix", [".onnx", ".air"])
def test_saves_do_not_pile_up_weights(cli, suffix):
    sources = {factor: scaling(f"in/{factor}{suffix}", factor) for factor in (2, 3, 4)}
    Path("out").mkdir()
    earlier = {}
    for factor in (2, 2, 3, 3, 4, 2, 2):
        outcome = cli("convert", sources[factor], f"out/m{suffix}")
        write("out/log", outcome.err)
        assert factor_of(f"out/m{suffix}") == factor
        assert len(names_in("out")) == 3
        if earlier.get("factor") == factor:
            assert {**contents("out"), Path("out/log"): b""} == earlier["files"]
        earlier = {"factor": factor, "files": {**contents("out"), Path("out/log"): b""}}


def test_saves_in_place_do_not_pile_up_weights(tmp_path):
    path = scaling(tmp_path / "m.onnx", 2)
    for step in range(4):
        model = gerewrite.load(path)
        model.graph.set_outputs([model.graph.outputs[0] + model.graph.add_const(ONES * (step + 1))])
        with warnings.catch_warnings(action="ignore"):
            model.save(path)
            model.save(path)
    assert factor_of(path) == 12
    assert len(names_in(tmp_path)) <= 4


def grow(path):
    """Give the model a new weight, in place. Returns the warnings."""
    model = gerewrite.load(path)
    model.graph.set_outputs([model.graph.add_const(ONES * (factor_of(path) + 1)) * model.graph.inputs[0]])
    model.graph.remove_node(model.graph.value("y").producer)
    model.graph.remove_node(model.graph.value("w").producer)
    with warnings.catch_warnings(record=True, action="always") as said:
        model.save(path)
    return " ".join(str(each.message) for each in said)


@pytest.mark.parametrize("location", ["m.onnx.data", "m.onnx_data", "m.onnx.0123456789ab.data", "sub/weights.bin"])
def test_the_weights_of_an_exporter_stay_and_are_called_unused(tmp_path, location):
    (tmp_path / "sub").mkdir()
    path = scaling(tmp_path / "m.onnx", 2, location)
    before = (tmp_path / location).read_bytes()
    assert f"{location} is now unused" in grow(path)
    assert ((tmp_path / location).read_bytes(), factor_of(path)) == (before, 3)


@pytest.mark.parametrize(
    ("change", "stays"),
    [
        (lambda weights: weights.chmod(0o600), False),
        (lambda weights: weights.chmod(0o444), True),
        (lambda weights: weights.write_bytes(ONES.tobytes()), True),
        (lambda weights: weights.with_name("link").symlink_to(weights), True),
        (lambda weights: weights.with_name("loop").symlink_to("loop"), False),
        (lambda weights: weights.with_name("m.onnx").rename("in/moved.onnx"), True),
    ],
    ids=["private", "protected", "rewritten", "linked", "loop", "moved"],
)
def test_our_own_weights_go_unless_someone_has_claimed_them(cli, change, stays):
    assert cli("convert", scaling("in/2.onnx", 2), "m.onnx").status == 0
    change(Path("m.onnx.data"))
    assert cli("convert", scaling("in/3.onnx", 3), "m.onnx").status == 0
    assert (Path("m.onnx.data").exists(), factor_of("m.onnx")) == (stays, 3)


@pytest.mark.parametrize("suffix", [".onnx", ".air"])
def test_each_file_keeps_the_mode_and_owner_of_the_one_it_replaces(cli, suffix):
    Path("out").mkdir()
    cli("convert", scaling(f"in/2{suffix}", 2), f"out/m{suffix}")
    owner = (1234, 4321) if os.getuid() == 0 else (os.getuid(), os.getgid())
    for path in Path("out").iterdir():
        os.chown(path, *owner)
        path.chmod(0o664 if path.suffix == suffix else 0o640)
    cli("convert", scaling(f"in/3{suffix}", 3), f"out/m{suffix}")
    statuses = [path.stat() for path in sorted(Path("out").iterdir())]
    assert [(each.st_mode & 0o777, each.st_uid, each.st_gid) for each in statuses] == [(0o664, *owner), (0o640, *owner)]


@pytest.mark.filterwarnings("ignore::gerewrite.GerewriteWarning")
def test_a_second_save_to_one_output_waits_for_the_first(tmp_path):
    first, second = (gerewrite.load(scaling(tmp_path / f"in/{factor}.onnx", factor)) for factor in (2, 3))
    out = tmp_path / "m.onnx"
    first.save(out)
    content = out.read_bytes()
    other = threading.Thread(target=second.save, args=[out])
    with output_files.output_to(out) as output:
        assert output.add_weights(".data", lambda file: file.write((ONES * 2).tobytes())) == "m.onnx.data"
        other.start()
        other.join(0.3)
        output.finish(lambda file: file.write(content))
        assert factor_of(out) == 2
    other.join()
    assert (factor_of(out), len(names_in(tmp_path))) == (3, 3)


def test_a_link_is_replaced_and_not_written_through(cli):
    """As in the Hugging Face cache, where snapshots are links to shared blobs."""
    scaling("blobs/m.onnx", 2)
    Path("snapshot").mkdir()
    for name in ("m.onnx", "m.bin"):
        Path("snapshot", name).symlink_to(f"../blobs/{name}")
    before = contents("blobs")
    outcome = cli("apply", "snapshot/m.onnx", "--pass", "insert_abs", "-o", "snapshot/m.onnx")
    assert (outcome.status, contents("blobs")) == (0, before)
    assert "it was a link" in outcome.err
    assert factor_of("snapshot/m.onnx") == 2
    assert cli("check", "snapshot/m.onnx").status == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-o m.bin --format onnx", "a weights file of the input"),
        ("-o plugin.py --format onnxtxt", "a plugin"),
        ("-o m.onnx --format readable", "readable does not hold all"),
        ("-o o.onnx --fusion-result m.onnx", "the input"),
        ("-o o.onnx --fusion-result sub/../m.bin", "a weights file"),
        ("-o o.onnx --fusion-result link", "a weights file"),
        ("-o o.onnx --fusion-result plugin.py", "a plugin"),
        ("-o o.onnx --fusion-result saving_helper.py", "Python code"),
        ("-o o.onnx --fusion-result ./o.onnx", "writes the model there"),
        ("-o o.onnx --fusion-result o.onnx.data", "weights of o.onnx"),
        ("-o o.onnx --fusion-result s.json --fusion-switch-file s.json", "this run reads"),
        ("-o o.onnx --fusion-result s.npz --sample s.npz", "this run reads"),
    ],
)
def test_no_output_replaces_what_the_run_needs(cli, monkeypatch, options, cause):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "saving_helper", raising=False)
    scaling("m.onnx", 2)
    Path("sub").mkdir()
    Path("link").symlink_to("m.bin")
    np.savez("s.npz", x0=ONES)
    write("s.json", '{"Switch": {}}')
    write("saving_helper.py", "")
    plugin(top="import saving_helper")
    before = contents()
    outcome = cli("apply", "m.onnx", "--plugin", "plugin.py", "--pass", "mine", *options.split())
    assert (outcome.status, contents()) == (2, before)
    assert cause in outcome.err


@pytest.mark.parametrize(
    "command", ["view m.onnx -o m.onnx", "view m.onnx -o m.bin", "convert m.onnx m.bin --format onnx"]
)
def test_nor_does_that_of_another_command(cli, command):
    scaling("m.onnx", 2)
    before = contents()
    assert (cli(*command.split()).status, contents()) == (2, before)


def test_nor_does_a_save_from_python(tmp_path):
    model = gerewrite.load(scaling(tmp_path / "m.onnx", 2))
    with pytest.raises(WriteError, match="a weights file of the input"):
        model.save(tmp_path / "m.bin", "onnx")


def field(number, body):
    return wire.header(number, wire.LENGTH_DELIMITED, len(body)) + body


def test_a_caffe_network_is_optimized_into_onnx_and_keeps_its_files(cli):
    layers = """
        layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 1 dim: 2 } } }
        layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y"
                inner_product_param { num_output: 1 bias_term: false } }
    """
    write("net.prototxt", layers)
    blob = field(7, field(1, b"\1\2")) + field(5, np.array([2, 3], "<f4").tobytes())
    Path("net.caffemodel").write_bytes(field(100, field(1, b"fc") + field(7, blob)))
    before = contents()
    for name in before:
        assert cli("optimize", "net.prototxt", "-o", name, "--format", "onnx").status == 2
    assert contents() == before
    assert cli("optimize", "net.prototxt", "-o", "net.onnx").status == 0
    assert run("net.onnx", x=np.ones((1, 2), np.float32))[0].tolist() == [[5]]


@pytest.mark.parametrize("place", ["body", "top"])
def test_a_chdir_in_a_plugin_moves_no_output(cli, tmp_path, place):
    scaling("m.onnx", 2)
    (tmp_path / "elsewhere").mkdir()
    plugin(**{place: f"os.chdir({str(tmp_path / 'elsewhere')!r})"})
    options = "-o o.onnx --fusion-result --dump-graph-path dumps"
    assert cli("apply", "m.onnx", "--plugin", "plugin.py", "--pass", "mine", *options.split()).status == 0
    assert not names_in(tmp_path / "elsewhere")
    assert factor_of(tmp_path / "o.onnx") == 2


def killed_at(step, action):
    """Run `action` in a child that is killed before its file operation of that number. Returns whether it was."""
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if child:
        return os.WIFSIGNALED(os.waitpid(child, 0)[1])
    steps = itertools.count()

    def count(event, _):
        if (event == "open" or event.startswith(("os.", "fcntl.", "test."))) and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        fsync = os.fsync
        os.fsync = lambda file: (sys.audit("test.fsync"), fsync(file))
        sys.addaudithook(count)
        action()
    finally:
        os._exit(0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gerewrite.GerewriteWarning")
@pytest.mark.parametrize(
    ("suffix", "earlier"), [(".onnx", ()), (".onnx", (2,)), (".air", (4, 2))], ids=["first", "second", "third"]
)
def test_a_kill_at_each_file_operation_leaves_a_whole_model(tmp_path, suffix, earlier):
    models = {factor: gerewrite.load(scaling(tmp_path / f"in/{factor}{suffix}", factor)) for factor in (2, 3, 4, 5)}
    found = set()
    for step in itertools.count():
        (folder := tmp_path / str(step)).mkdir()
        out = folder / f"m{suffix}"
        for factor in earlier:
            models[factor].save(out)
        was_killed = killed_at(step, lambda out=out: models[3].save(out))
        found.add(factor_of(out) if out.exists() else None)
        models[5].save(out)
        assert (factor_of(out), len(names_in(folder))) == (5, 2), f"after a kill at step {step}"
        if not was_killed:
            break
    assert found == {2 if earlier else None, 3}
    assert step > 10


def test_a_save_leaves_the_files_of_one_that_is_under_way(tmp_path):
    model = gerewrite.load(scaling(tmp_path / "in/m.onnx", 2))

    def interrupt(out):
        model.save(tmp_path / "other.onnx")
        out.write(b"location slow.onnx.data")

    with output_files.output_to(tmp_path / "slow.onnx") as output:
        output.add_weights(".data", lambda out: out.write(b"weights"))
        output.finish(interrupt)
    assert (tmp_path / "slow.onnx.data").read_bytes() == b"weights"


def test_a_failure_after_the_weights_are_placed_takes_them_back(tmp_path):
    with contextlib.suppress(KeyboardInterrupt), output_files.output_to(tmp_path / "m.onnx") as output:
        output.add_weights(".data", lambda out: out.write(b"weights"))
        assert (tmp_path / "m.onnx.data").exists()
        raise KeyboardInterrupt
    assert not names_in(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("handler", "status", "written"), [(signal.SIG_DFL, 130, 0), (signal.SIG_IGN, 0, 2)])
def test_a_hangup_cleans_up_unless_it_is_ignored(cli, handler, status, written):
    scaling("in/m.onnx", 2)
    Path("out").mkdir()
    plugin(top=f"os.fsync = lambda file: os.kill(os.getpid(), {signal.SIGHUP.value})")
    command = "-m gerewrite apply in/m.onnx --plugin plugin.py --pass mine -o out/m.onnx"
    process = subprocess.run(
        [sys.executable, *command.split()], preexec_fn=lambda: signal.signal(signal.SIGHUP, handler), check=False
    )
    assert (process.returncode, len(names_in("out"))) == (status, written)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("info m.onnx >/dev/full", 2, "gerewrite: error: cannot write to standard output: No space left on device\n"),
        ("--help >/dev/full", 0, ""),
        ("apply m.onnx --plugin plugin.py --pass mine -o o.onnx >&- 2>&-", 0, ""),
    ],
)
def test_a_full_or_closed_standard_output(cli, command, status, message):
    scaling("m.onnx", 2)
    plugin(body="print('words', flush=True)")
    process = subprocess.run(f"'{sys.executable}' -m gerewrite {command}", shell=True, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (status, message)
