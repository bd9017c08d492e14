"""Bad input gets a clear error, awkward input works, and no failure damages a file."""

import os
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite import ReadError
from gerewrite.files import reading
from gerewrite.ir.internals import tensor_of
from helpers import ROOT, build, ge_message, parse, run, write

WEIGHT = np.arange(-50_000, 50_000, dtype=np.float32)
ZEROS = np.zeros_like(WEIGHT)
SUFFIXES = {".onnx": "onnx", ".onnxtxt": "onnx", ".air": "ge", ".txt": "ge"}


def save(path, weight=WEIGHT[:4]):
    build(SUFFIXES[path.suffix], lambda x: x + x.graph.add_const(weight, "权重"), f"float32[{len(weight)}]").save(path)
    return path


def save_external(path, location="weights.bin"):
    proto = parse("g (float[100000] x) => (float[100000] y) { y = Add(x, w) }")
    tensor = proto.graph.initializer.add(name="w", dims=WEIGHT.shape, data_type=onnx.TensorProto.FLOAT)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(proto.SerializeToString())
    (path.parent / "weights.bin").write_bytes(WEIGHT.tobytes())
    return path


def assert_refused(outcome, *words):
    assert (outcome.status, len(outcome.err.splitlines())) == (2, 1), outcome.err
    assert all(word in outcome.err for word in words), outcome.err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        (b"", "empty"),
        (b" \r\n", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"hello, world", "not an ONNX model"),
        (b"PK\x03\x04....", "ZIP"),
        (np.random.default_rng(0).bytes(500), "not an ONNX model"),
        (onnx.numpy_helper.from_array(WEIGHT[:9]).SerializeToString(), "not an ONNX model"),
        (b'graph { op { name: "a" input: "ghost:0" } }', "ghost"),
        (b"graph {" + b"attr { value { g {" * 200, "nested"),
        (b'graph("g"):\n', "readable dump"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("command", [("info",), ("apply", "--pass", "insert_abs", "-o", "o.onnx")])
def test_unreadable_input(cli, tmp_path, content, cause, command):
    if content is not None:
        (tmp_path / "in.onnx").write_bytes(content)
    assert_refused(cli(command[0], "in.onnx", *command[1:]), "in.onnx", cause)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_cut_anywhere_is_refused(tmp_path, suffix):
    data = save(tmp_path / f"m{suffix}").read_bytes().rstrip()
    for length in range(1, len(data), 1 + len(data) // 300):
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(ReadError, match="cut.off" if length > 40 else "cut"):
            gerewrite.load(tmp_path / "cut")


@pytest.mark.parametrize("suffix", [".onnxtxt", ".txt"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_text_as_people_save_it(tmp_path, suffix, encoding):
    clean = save(tmp_path / f"m{suffix}")
    text = "# a first comment, 注释\n" + clean.read_text(encoding="utf-8")
    (odd := tmp_path / "我的 模型.bin").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert str(gerewrite.load(odd).graph) == str(gerewrite.load(clean).graph)


@pytest.mark.parametrize(
    ("output", "cause"),
    [("nowhere/o.onnx", "does not exist"), (".", "folder"), ("o.pb", "suffix"), ("o.air", "dialect")],
)
def test_an_output_that_cannot_be_written(cli, tmp_path, output, cause):
    assert_refused(cli("apply", save(tmp_path / "m.onnx"), "--pass", "insert_abs", "-o", output), cause)


@pytest.mark.parametrize(
    ("location", "cause"),
    [("gone.bin", "missing"), ("../weights.bin", "outside"), ("/etc/hostname", "outside"), ("link.bin", "outside")],
)
def test_bad_external_data(cli, tmp_path, location, cause):
    (tmp_path / "weights.bin").write_bytes(WEIGHT.tobytes())
    path = save_external(tmp_path / "sub/m.onnx", location)
    (tmp_path / "sub/link.bin").symlink_to(tmp_path / "weights.bin")
    assert_refused(cli("info", path), location, cause)


def test_a_cut_off_weights_file(cli, tmp_path):
    save_external(tmp_path / "m.onnx")
    os.truncate("weights.bin", 100)
    assert_refused(cli("info", "m.onnx"), "weights.bin", "cut off")


@pytest.mark.parametrize("output", ["a/m.onnx", "a/other.onnx", "b/m.onnx"])
def test_external_weights_follow_the_model(cli, tmp_path, output):
    save_external(tmp_path / "a/m.onnx")
    (tmp_path / "b").mkdir()
    assert cli("apply", "a/m.onnx", "--pass", "insert_abs", "-o", output).status == 0
    assert np.array_equal(run(output, x=ZEROS)[0], abs(WEIGHT))
    assert (tmp_path / "a/weights.bin").read_bytes() == WEIGHT.tobytes()
    assert (tmp_path / output).stat().st_size < 1000


def test_the_outside_weights_of_an_air_file_follow_it(tmp_path):
    message = ge_message(save(tmp_path / "m.air", WEIGHT))
    (const,) = (node for node in message.graph[0].op if node.type == "Const")
    (tmp_path / "w_file").write_bytes(const.attr["value"].t.data)
    const.attr["value"].t.data, const.attr["location"].s, const.attr["length"].i = b"", b"w_file", WEIGHT.nbytes
    (tmp_path / "m.air").write_bytes(message.SerializeToString())
    (tmp_path / "b").mkdir()
    gerewrite.load(tmp_path / "m.air").save(tmp_path / "b/m.air")
    (tmp_path / "w_file").unlink()
    assert np.array_equal(gerewrite.load(tmp_path / "b/m.air").graph.value("权重").const, WEIGHT)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_saving_over_the_input_keeps_the_weights(tmp_path, suffix):
    model = gerewrite.load(path := save(tmp_path / f"m{suffix}", WEIGHT[:6000]))
    for name in ("insert_abs", "remove_abs"):
        gerewrite.apply(model, [name])
        model.save(path)
    assert np.array_equal(gerewrite.load(path).graph.value("权重").const, WEIGHT[:6000])
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", [".onnx", ".air"])
def test_weights_are_streamed(tmp_path, suffix):
    path = save(tmp_path / f"m{suffix}", np.ones(16 << 20, np.float32))
    tracemalloc.start()
    model = gerewrite.load(path)
    gerewrite.apply(model, ["insert_abs"])
    model.save(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 4


def test_weights_that_change_under_a_model_are_noticed(tmp_path):
    model = gerewrite.load(save_external(tmp_path / "m.onnx"))
    (tmp_path / "weights.bin").write_bytes(b"other")
    with pytest.raises(ReadError, match="changed"):
        model.save(tmp_path / "o.onnx")
    assert not (tmp_path / "o.onnx").exists()


@pytest.mark.parametrize(("failure", "status"), [(KeyboardInterrupt(), 130), (OSError(28, "No space left"), 2)])
def test_a_failure_while_writing_damages_nothing(cli, tmp_path, monkeypatch, failure, status):
    def copy_half(span, out):
        out.write(b"half")
        raise failure

    before = save(tmp_path / "m.onnx", WEIGHT).read_bytes()
    monkeypatch.setattr(reading.Span, "copy_to", copy_half)
    assert cli("apply", "m.onnx", "--pass", "insert_abs", "-o", "m.onnx").status == status
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("m.onnx", before)]


@pytest.mark.slow
def test_a_real_ctrl_c(tmp_path):
    before = save(tmp_path / "m.onnx").read_bytes()
    source = (ROOT / "examples/abs_plugin.py").read_text()
    # In short naps: a signal that comes just before a blocking call does not end it.
    wait = "import time; print(flush=True); [time.sleep(0.02) for _ in range(1500)]"
    write(tmp_path / "p.py", source.replace("graph.insert(op.Abs, before=port)", wait))
    command = [sys.executable, "-m", "gerewrite", "apply", "m.onnx", "--plugin", "p.py", "--pass", "abs_before_add"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # A runner that was started in the background ignores SIGINT, and its children would too.
    with subprocess.Popen(
        [*command, "-o", "m.onnx"],
        cwd=tmp_path,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **pipes,
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (130, b"gerewrite: interrupted\n")
    assert (tmp_path / "m.onnx").read_bytes() == before


@pytest.mark.parametrize("name", ["model.onnx", "model.air"])
def test_a_large_weight_tells_its_place_until_the_file_is_replaced(tmp_path, name):
    path, weight = tmp_path / name, np.arange(8192, dtype=np.float32)
    graph = gerewrite.Graph("g", "onnx" if name.endswith("onnx") else "ge")
    gerewrite.Model(graph.set_outputs([graph.add_input("x", "float32[8192]") + graph.add_const(weight, "w")])).save(
        path
    )
    tensor = tensor_of(gerewrite.load(path).graph.value("w")).detached()
    file, offset = tensor.place()
    assert np.array_equal(np.fromfile(file, np.float32, 8192, offset=offset), weight)
    gerewrite.Model(graph).save(path)
    assert tensor.place() is None
