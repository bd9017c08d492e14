"""Each form of a sample gives the right array to the right input, or says what is unclear."""

import base64
import io
import json
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite.analysis.samples import fitted, read_samples
from helpers import parse

A, B = np.float32([[1, 2], [3, 4]]), np.float32([[5, 6], [7, 8]])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("d").mkdir()


def graph_of(**types):
    graph = gerewrite.Graph("g")
    return graph.set_outputs([graph.add_input(name, type) for name, type in types.items()])


def pair(first="z", second="a/b:0"):
    return graph_of(**{first: "float32[N,2]", second: "float32[N,2]"})


def fed(source, graph):
    """The arrays of each sample, in the order of the inputs. Fitting twice changes nothing."""
    samples = [fitted(fitted(sample, graph), graph) for sample in read_samples(source)]
    return [[sample.arrays[value.name].tolist() for value in graph.inputs] for sample in samples]


def npy(array, save=np.save):
    save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def pb(array, name=None):
    return onnx.numpy_helper.from_array(array, name).SerializeToString()


def encoded(content):
    return {"array": base64.b64encode(content).decode(), "polygraphy_class": "ndarray"}


def polygraphy(*samples, encoding="utf-8"):
    return json.dumps(samples, indent=4).encode(encoding)


def npz(*arrays, **named):
    np.savez(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


def put(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


EARLY = {"array": npy(B, np.savez).decode("latin-1"), "__polygraphy_encoded_ndarray": "polygraphy_type"}
OBJECTS = np.array([{"label": 1}])
FORMS = {
    "named": ("s.npz", {"s.npz": npz(**{"y": B, "a/b:0": B, "z": A, "notes": OBJECTS})}),
    "unnamed": ("s.npz", {"s.npz": npz(A, B)}),
    "mixed": ("s.npz", {"s.npz": npz(B, z=A)}),
    "npy": ("d", {"d/z.npy": npy(A), "d/a_b_0.NPY": npy(B), "d/._z.npy": b"\0\5", "d/y.npy": b"", "d/README": b""}),
    "layouts": ("d", {"d/9.npy": npy(np.asfortranarray(A)), "d/10.npy": npy(B.astype(">f8"))}),
    "pb": ("d", {"d/input_0.pb": pb(A), "d/input_1.pb": pb(B), "d/output_0.pb": pb(B, "z")}),
    "pb by name": ("d", {"d/input_1.pb": pb(A, "z"), "d/input_0.pb": pb(B, "a/b:0")}),
    "pb of other names": ("d", {"d/input_0.pb": pb(A, "q"), "d/input_1.pb": pb(B, "p")}),
    "bin": ("d", {"d/input_0.bin": A.tobytes(), "d/input_1.bin": B.tobytes(), "d/output_0.bin": b"1"}),
    "listed": ("q.bin,p.npy", {"q.bin": A.tobytes(), "p.npy": npy(B)}),
    "json": ("s.json", {"s.json": polygraphy({"z": encoded(npy(A)), "a/b:0": EARLY}, encoding="utf-16")}),
    "lists": ("s.json", {"s.json": json.dumps({"z": A.tolist(), "a/b:0": B.tolist()}).encode("utf-8-sig")}),
}


@pytest.mark.parametrize(("source", "files"), FORMS.values(), ids=FORMS)
def test_each_form(source, files):
    put(files)
    assert fed(source, pair()) == [[A.tolist(), B.tolist()]]


def test_arrays_in_python():
    assert fed([(A, B)], pair()) == [[A.tolist(), B.tolist()]]
    assert fed(A, graph_of(x="float32[N,2]")) == [[A.tolist()]]


@pytest.mark.parametrize(
    ("source", "files"),
    [
        ("s.json", {"s.json": polygraphy({"x": encoded(npy(A))}, {"x": encoded(npy(B))})}),
        ("d", {"d/test_data_set_2/input_0.pb": pb(A), "d/test_data_set_10/input_0.pb": pb(B)}),
        ("d", {"d/1.npz": npz(A), "d/2.npz": npz(x=B)}),
        (["cat.npy", "dog,1.bin"], {"cat.npy": npy(A), "dog,1.bin": B.tobytes()}),
    ],
)
def test_several_samples(source, files):
    put(files)
    assert fed(source, graph_of(x="float32[N,2]")) == [[A.tolist()], [B.tolist()]]


def test_numbered_files_for_inputs_with_such_names():
    put({"d/input_0.pb": pb(A), "d/input_1.pb": pb(B), "e/input_0.npy": npy(A), "e/input_1.npy": npy(B)})
    assert fed("d", pair("input_1", "input_2")) == [[A.tolist(), B.tolist()]]
    with pytest.raises(gerewrite.UsageError, match="by their numbers"):
        fed("e", pair("input_1", "input_2"))


@pytest.mark.parametrize(
    ("types", "shape"),
    [
        ({"x": "float32[2,3,2]", "y": "int8[3]"}, (2, 3, 2)),
        ({"x": "float32[N,2]", "y": "int8[N]"}, (6, 2)),
        ({"x": "float32[N,N,3]", "y": "int8[3]"}, (2, 2, 3)),
        ({"x": "float32[B,T]", "y": "int8[B]"}, (3, 4)),
    ],
)
def test_the_type_settles_a_raw_shape(types, shape):
    put({"d/x.bin": np.arange(12, dtype="f").tobytes(), "d/y.bin": b"\1\2\3"})
    assert fed("d", graph_of(**types)) == [[np.arange(12).reshape(shape).tolist(), [1, 2, 3]]]


def test_a_raw_file_keeps_its_meaning_when_a_pass_narrows_the_input():
    put({"x.bin": A.tobytes()})
    (sample,) = read_samples("x.bin")
    for dtype in ("float32", "float16"):
        assert fitted(sample, graph_of(x=f"{dtype}[N,2]")).arrays["x"].tolist() == A.tolist()


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    ("type", "name", "content", "cause"),
    [
        ("float32[H,W]", "s.bin", A.tobytes(), "more than one way"),
        ("float32[N,3]", "s.bin", A.tobytes(), r"4 raw elements for 'x' do not fit float32\[N, ?3\]"),
        ("float32[N]", "s.bin", b"123", "not elements of float32"),
        ("bool[N]", "s.bin", A.tobytes(), "not elements of bool"),
        ("bfloat16[N]", "s.npy", npy(np.uint16([16256])), "numbers or the bits"),
        ("float32[N,2]", "s.npz", npz(A, B), "2 arrays without an input's name"),
        ("float32[N,2]", "s.npz", npz(picture=A), "no array for the input 'x'"),
        ("float32[N,2]", "s.npy", npy(A)[:-1], "cut off"),
        ("float32[N,2]", "s.pb", pb(A)[:-1], "cut off"),
        ("float32[N,2]", "s.json", b'{"lst": [], "polygraphy_class": "RunResults"}', "--save-inputs"),
        ("float32[N,2]", "s.json", b'{"x": [[1], [2, 3]]}', "not an array"),
        ("float32[N,2]", "s.csv", b"1,2", "format is not known"),
        ("float32[N]", "s.pkl", pickle.dumps(Trap()), "pickle"),
        ("float32[N]", "s.npy", npy(np.array([Trap()])), "pickle"),
        ("float32[N]", "s.npz", npz(x=np.array([Trap()]), y=A), "pickle"),
        ("float32[N]", "s.json", polygraphy({"x": encoded(pickle.dumps(Trap()))}), "pickle"),
        ("float32[N]", "s.json", polygraphy({"x": encoded(npy(np.array([Trap()])))}), "pickle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_file_and_the_cause(type, name, content, cause):
    put({name: content})
    with pytest.raises(gerewrite.GerewriteError, match=f"^{name}: .*{cause}"):
        fed(name, graph_of(x=type))
    assert not Path("unpickled").exists()


HALVES = A.astype(ml_dtypes.bfloat16)


@pytest.mark.parametrize(
    ("name", "content"),
    [("s.npz", npz(x=HALVES)), ("s.npy", npy(A)), ("s.pb", pb(HALVES)), ("s.bin", HALVES.tobytes())],
    ids=["npz", "float32", "pb", "bin"],
)
def test_bfloat16_goes_through_a_run(cli, name, content):
    put({name: content})
    text = """g (bfloat16[N,2] x) => (bfloat16[N,2] y) {{
        i = Identity(x)  f = Cast<to = 1>(i)  n = {}(f)  y = Cast<to = 16>(n) }}"""
    for operator in ("Neg", "Abs"):
        onnx.save(parse(text.format(operator)), f"{operator}.onnx")
    assert fed(name, gerewrite.load("Neg.onnx").graph) == [[A.tolist()]]
    check = cli("optimize", "Neg.onnx", "-o", "o.onnx", "--sample", name, "--json").json["model_check"]
    assert (check["verdict"], check["samples"]) == ("equal", 1)
    assert cli("diff", "Abs.onnx", "o.onnx", "--values", "--sample", name).out.startswith(f"different: on {name}")


def test_no_output_replaces_a_file_of_a_sample_folder(cli):
    put({"d/x.bin": A.tobytes()})
    onnx.save(parse("g (float[N,2] x) => (float[N,2] y) { y = Relu(x) }"), "m.onnx")
    assert cli("optimize", "m.onnx", "--sample", "d", "-o", "d/x.bin", "--format", "onnx").status == 2
    assert Path("d/x.bin").read_bytes() == A.tobytes()
