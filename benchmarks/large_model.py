"""The memory that the whole-model check takes on a model of 3 GB."""

import json
import tempfile
from pathlib import Path

import numpy as np
import onnx

from timing import ours, race, table

WIDTH, BYTES = 4096, 3_100_000_000


def make_layers(path: Path, dtype: str) -> Path:
    """Dense layers, each with an Identity to remove. Their weights lie in a file beside the model."""
    weight = (np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5).astype(dtype)
    code = onnx.helper.np_dtype_to_tensor_dtype(weight.dtype)
    count = BYTES // weight.nbytes
    body = " ".join(f"p{k} = MatMul(t{k}, w{k})  q{k} = Identity(p{k})  t{k + 1} = Tanh(q{k})" for k in range(count))
    rows = f"{onnx.TensorProto.DataType.Name(code).lower()}[N,{WIDTH}]"
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    model = onnx.parser.parse_model(f"{header} layers ({rows} t0) => ({rows} t{count}) {{ {body} }}")
    with path.with_suffix(".bin").open("wb") as file:
        for k in range(count):
            tensor = model.graph.initializer.add(name=f"w{k}", data_type=code, dims=weight.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": path.with_suffix(".bin").name, "offset": file.tell(), "length": weight.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(np.roll(weight, k, 0).tobytes())
    path.write_bytes(model.SerializeToString())
    return path


def main() -> None:
    rows = []
    for dtype in ("float32", "float16"):
        with tempfile.TemporaryDirectory() as folder:
            model = make_layers(Path(folder, "layers.onnx"), dtype)
            command = ours("apply", model, "--pass", "remove_no_ops", "--json", "-o", Path(folder, "out.onnx"))
            (run,) = race({"gerewrite": command}, repeat=1).values()
        verdict = json.loads(run.output)["model_check"]["verdict"]
        rows.append([dtype, verdict, f"{run.seconds:.0f} s", f"{run.megabytes:.0f} MB"])
    table(["Weights", "Whole model", "Time", "Peak memory"], rows)


if __name__ == "__main__":
    main()
