"""Compile `ge_model.proto` into the descriptor that the package loads; with `--check`, only compare.

The output is a serialised descriptor, not a `_pb2` module: it is tied to no protobuf release, and
goes into a private pool, so that gerewrite can share a process with CANN's own `ge.proto` package.
"""

import argparse
import runpy
import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from grpc_tools import protoc

SCHEMA = Path(__file__).resolve().with_name("ge_model.proto")
TARGET = SCHEMA.parents[1] / "gerewrite" / "dialects" / "ge" / "_descriptor.py"


def compile_schema() -> FileDescriptorProto:
    """Run protoc on the schema."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "descriptors")
        if protoc.main(["protoc", f"-I{SCHEMA.parent}", f"--descriptor_set_out={out}", SCHEMA.name]):
            sys.exit(f"{SCHEMA.name} does not compile")
        return FileDescriptorSet.FromString(out.read_bytes()).file[0]


def main() -> None:
    """Write the module, or exit with 1 if it is out of date."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the generated module is out of date")
    check, descriptor = parser.parse_args().check, compile_schema()
    if check:
        if FileDescriptorProto.FromString(runpy.run_path(str(TARGET))["SERIALIZED"]) != descriptor:
            sys.exit(f"{TARGET.name} is out of date; run `make proto`")
        return
    data = descriptor.SerializeToString()
    lines = "".join(f"    {data[start : start + 48]!r}\n" for start in range(0, len(data), 48))
    header = f"# Generated from proto/{SCHEMA.name} by proto/generate.py. Do not edit.\n"
    TARGET.write_text(f"{header}SERIALIZED = (\n{lines})\n", newline="\n")


if __name__ == "__main__":
    main()
