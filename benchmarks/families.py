"""The CPU time of `optimize` on the corpus's families of models, beside that of an earlier commit."""

import argparse
import compileall
import subprocess
import tempfile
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=RELEASE)
    parser.add_argument("--repeat", type=int, default=2)
    arguments = parser.parse_args()
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        earlier = checked_out(arguments.commit, Path(folder))
        for name in sorted(each.name.removesuffix(".onnx.xz") for each in CORPUS.glob("families/*.onnx.xz")):
            job: Command = ["optimize", filled(name, Path(folder)), "-o", Path(folder, "out.onnx")]
            commands = {"gerewrite": ours(*job), f"gerewrite at {arguments.commit}": from_folders(earlier, *job)}
            seconds[name] = [run.cpu_seconds for run in race(commands, arguments.repeat).values()]
    seconds["all"] = [sum(column) for column in zip(*seconds.values(), strict=True)]
    rows = ([name, f"{now:.1f} s", f"{then:.1f} s", f"{now / then:.2f}"] for name, (now, then) in seconds.items())
    table(["Model", "CPU time", f"At {arguments.commit}", "Ratio"], rows)


if __name__ == "__main__":
    main()
