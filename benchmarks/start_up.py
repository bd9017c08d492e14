"""Start-up, beside importing onnx."""

import tempfile
from pathlib import Path

from timing import ours, race, table
from workloads import make_chain


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model, result = make_chain(Path(folder, "two.onnx"), 2), Path(folder, "out.onnx")
        runs = race(
            {
                "import onnx": ["-c", "import onnx"],
                "gerewrite --help": ours("--help"),
                "gerewrite apply": ours("apply", model, "--pass", "fuse_matmul_add", "--require-match", "-o", result),
            },
            repeat=9,
        )
    floor = runs["import onnx"].seconds
    table(
        ["Command", "Time", "Ratio"],
        ([f"`{name}`", f"{run.seconds:.2f} s", f"{run.seconds / floor:.2f}"] for name, run in runs.items()),
    )


if __name__ == "__main__":
    main()
