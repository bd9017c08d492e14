"""The CPU time of `optimize` on the corpus's families of models, beside that of an earlier commit."""

import argparse
import compileall
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from timing import HERE, Command, ours, race, table
from workloads import CORPUS, filled

RELEASE = "73c294c"


def checked_out(commit: str, folder: Path) -> list[str]:
    """The folders to import that commit's packages from."""
    archive = subprocess.check_output(["git", "archive", commit, "gerewrite", "plugins"], cwd=HERE.parent)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    compileall.compile_dir(folder, quiet=2)
    return [str(folder), str(folder / "plugins")]


def from_folders(folders: list[str], *arguments: str | Path) -> Command:
    program = f"import runpy, sys; sys.path[:0] = {folders!r}; runpy.run_module('gerewrite', run_name='__main__')"
    return ["-c", program, *arguments]


def row(name: str, now: float, then: float) -> list[str]:
    return [name, f"{now:.1f} s", f"{then:.1f} s", f"{now / then:.2f}"]


def rows(commit: str, repeat: int) -> Iterator[list[str]]:
    total_now = total_then = 0.0
    with tempfile.TemporaryDirectory() as folder:
        earlier = checked_out(commit, Path(folder))
        for name in sorted(each.name.removesuffix(".onnx.xz") for each in CORPUS.glob("families/*.onnx.xz")):
            job: Command = ["optimize", filled(name, Path(folder)), "-o", Path(folder, "out.onnx")]
            now, then = race({"gerewrite": ours(*job), commit: from_folders(earlier, *job)}, repeat).values()
            if then.status:
                yield [name, f"{now.cpu_seconds:.1f} s", "failed", ""]
                continue
            total_now += now.cpu_seconds
            total_then += then.cpu_seconds
            yield row(name, now.cpu_seconds, then.cpu_seconds)
    yield row("all that both finish", total_now, total_then)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=RELEASE)
    parser.add_argument("--repeat", type=int, default=2)
    arguments = parser.parse_args()
    table(["Model", "CPU time", f"At {arguments.commit}", "Ratio"], rows(arguments.commit, arguments.repeat))


if __name__ == "__main__":
    main()
