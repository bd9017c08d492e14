"""The command line's grammar. It imports nothing heavy, so that `--help` is quick."""

from __future__ import annotations

import argparse
from typing import Any

from gerewrite import __version__
from gerewrite.errors import suggest

_EPILOG = "exit status: 0 done; 1 a pass, check or comparison failed; 2 wrong usage or unreadable input"


class _Parser(argparse.ArgumentParser):
    def _check_value(self, action: argparse.Action, value: object) -> None:
        """Refuse what is not among the choices, as argparse does, and name the nearest one."""
        try:
            super()._check_value(action, value)
        except argparse.ArgumentError as error:
            hint = suggest(str(value), map(str, action.choices or ()))
            raise argparse.ArgumentError(action, error.message + hint) from None


def assignment(text: str) -> tuple[str, str]:
    """Read `KEY=VALUE`."""
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return key, value


def optional_assignment(text: str) -> tuple[str, str]:
    """Read `KEY=VALUE`, or `VALUE` with an empty key."""
    key, _, value = text.rpartition("=")
    return key, value


# Options that can be given again. argparse copies a default list before it adds to it.
_REPEATED: dict[str, Any] = {"action": "append", "default": []}
_ASSIGNMENTS: dict[str, Any] = {**_REPEATED, "type": assignment}
_NAMES: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}


def build_parser() -> argparse.ArgumentParser:
    """The parser. Each command's `handler` is `module.function` within this package."""
    parser = _Parser(
        prog="gerewrite",
        description="Write, test and apply graph passes for ONNX models and GE graphs.",
        epilog=_EPILOG,
    )
    parser.add_argument("--version", action="version", version=f"gerewrite {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, handler: str, summary: str, *, reads: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", epilog=_EPILOG, allow_abbrev=False
        )
        sub.set_defaults(handler=handler)
        if reads:
            sub.add_argument("input", metavar="IN", help="an ONNX, GE or Caffe model; the format is told by content")
            sub.add_argument("--member", metavar="NAME", help="which model of an .om that holds several")
        sub.add_argument("--json", action="store_true", help="print one JSON object, and nothing else")
        return sub

    apply = command("apply", "pass_commands.apply", "run the named passes, each at its stage, and change nothing else")
    _passes(apply, required=True)
    _results(apply)
    _running(apply)
    _preparing(apply)

    optimize = command("optimize", "pass_commands.optimize", "run all stages, with every pass that preserves values")
    _results(optimize)
    _optimizing(optimize)

    summary = command(
        "summary", "summary_command.summary", "optimize, then estimate streams and memory as GE would plan them"
    )
    summary.add_argument("other", metavar="OTHER", nargs="?", help="a second model, to show beside the first")
    summary.add_argument("--compare", action="store_true", help="show the model without and with the named passes")
    summary.add_argument("--subgraph", metavar="NAME", help="summarise this subgraph")
    summary.add_argument("--no-optimize", dest="optimize", action="store_false", help="run only the named passes")
    summary.add_argument("--all", action="store_true", help="list every tensor that is alive at the peak")
    _optimizing(summary)

    explain = command("explain", "comparison_commands.explain", "say where a pass fires, and why not elsewhere")
    _passes(explain, required=True)
    _preparing(explain)
    _assume(explain)
    explain.add_argument("--no-verify", dest="verify", action="store_false", help="skip the numeric checks")
    explain.add_argument("--all", action="store_true", help="list every site")

    diff = command(
        "diff", "comparison_commands.diff", "compare the structure or the results of two models", reads=False
    )
    diff.add_argument("first", metavar="A", help="a model; or a folder of dumps, to compare each stage with the last")
    diff.add_argument("second", metavar="B", nargs="?", help="another model")
    diff.add_argument("--node", metavar="NAME", help="list only the stages that changed this node")
    diff.add_argument("--values", action="store_true", help="run both on the same inputs, and compare the results")
    diff.add_argument(
        "--input", dest="inputs", metavar="NAME=FILE.npy", help="use this array, not samples", **_ASSIGNMENTS
    )
    _samples(diff)
    _assume(diff)
    diff.add_argument("--shape", metavar="NAME=1,128", help="sample an input at this shape", **_ASSIGNMENTS)
    diff.add_argument(
        "--tolerance", metavar="T", type=float, default=0.0, help="allow this much more than rounding explains"
    )
    diff.add_argument("--all", action="store_true", help="list every difference")

    _plugins(command("passes", "list_commands.passes", "list the passes, with their stages and plugins", reads=False))
    _plugins(command("stages", "list_commands.stages", "list GE's stages, and what runs at each", reads=False))

    info = command("info", "inspection_commands.info", "show a model's counts, inputs and outputs")
    _preparing(info)
    info.add_argument("--graph", action="store_true", help="print the graph itself, as GE's readable dump")
    _preparing(command("check", "inspection_commands.check", "list a model's violations of the invariants"))

    convert = command("convert", "conversion_commands.convert", "write a model in another file format")
    convert.add_argument(
        "output", metavar="OUT", help="the suffix names the format: .onnx, .onnxtxt, .air, .txt, .pbtxt, .json"
    )
    convert.add_argument("--dialect", choices=("ge", "onnx"), help="translate the operators to that dialect")
    _format(convert)
    _preparing(convert)
    convert.add_argument("--no-verify", dest="verify", action="store_false", help="skip the numeric checks")
    convert.add_argument(
        "--rename", metavar="OLD=NEW", help="rename an input, an output or any other tensor or node", **_ASSIGNMENTS
    )

    extract = command(
        "extract", "conversion_commands.extract", "cut a region out of a model, with its shapes and constants"
    )
    extract.add_argument("--node", dest="nodes", metavar="NAME", help="keep these nodes", **_NAMES)
    extract.add_argument(
        "--from", dest="sources", metavar="TENSOR", help="make these the inputs (default: the model's)", **_NAMES
    )
    extract.add_argument(
        "--to", dest="targets", metavar="TENSOR", help="make these the outputs (default: the model's)", **_NAMES
    )
    _output(extract)
    _preparing(extract)

    join = command("join", "join_command.join", "make one model that runs A, then B", reads=False)
    join.add_argument("first", metavar="A", help="the model that runs first")
    join.add_argument("second", metavar="B", help="the model that takes its results")
    join.add_argument(
        "--connect",
        metavar="OUTPUT=INPUT",
        help="feed an input of B from an output, or an input, of A (default: by name, or else by position)",
        **_ASSIGNMENTS,
    )
    join.add_argument("--no-verify", dest="verify", action="store_false", help="skip the check against A then B")
    _output(join)

    view = command(
        "view", "view_command.view", "show a model, or what has changed in it, as an offline page", reads=False
    )
    view.add_argument("input", metavar="IN", nargs="?", help="a model or a folder of dumps; without one, choose it")
    view.add_argument("other", metavar="B", nargs="?", help="a second model, to show what has changed")
    view.add_argument("-o", "--output", metavar="OUT.html", help="save the page, and do not open it")
    view.add_argument("--member", metavar="NAME", help="which model of an .om that holds several")
    _checks(view)
    _passes(view, required=False)
    _preparing(view)

    run = command("run", "script_command.run", "run a Python script in which `import ge` works", reads=False)
    run.add_argument("script", metavar="SCRIPT", help="a script that is written against GE's Python API")
    run.add_argument("arguments", metavar="ARG", nargs=argparse.REMAINDER, help="what the script gets in sys.argv")

    # Each command so far may meet a GE graph.
    for each in commands.choices.values():
        _prototypes(each)

    new = command("new", "scaffold.new", "start a plugin package, with a rule and passing tests", reads=False)
    new.add_argument("name", metavar="NAME", help="the package's name, and the folder to create")

    completion = command("completion", "completion.completion", "print a script for tab completion", reads=False)
    completion.add_argument("shell", choices=("bash", "zsh", "fish", "powershell"), help="the shell that will run it")
    return parser


def _prototypes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prototypes",
        metavar="PATH",
        help="GE operator prototypes: a REG_OP header, msopgen's JSON, a folder of them or a CANN install",
        **_REPEATED,
    )


def _plugins(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plugin", metavar="FILE", help="load a plugin: a file, a package folder or a module", **_REPEATED
    )


def _passes(parser: argparse.ArgumentParser, *, required: bool) -> None:
    parser.add_argument(
        "--pass", dest="passes", metavar="NAME", required=required, help="a pass, as NAME or PLUGIN:NAME", **_NAMES
    )
    _plugins(parser)
    parser.add_argument(
        "--target",
        choices=("onnx", "onnxruntime", "ascend"),
        default="onnx",
        help="whose fused operators passes may write (default: the standard's, at the model's opset)",
    )
    parser.add_argument("--option", metavar="KEY=VALUE", help="a value for context.options", **_ASSIGNMENTS)
    parser.add_argument(
        "--preserves",
        metavar="[PASS=]CLAIM",
        help="hold a pass, or all that use GE's API, to values, signature or structure",
        type=optional_assignment,
        **_REPEATED,
    )


def _format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        metavar="F",
        help="write onnx, onnxtxt, air, ge_proto, ge_onnx, json or readable, whatever the suffix",
    )


def _output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", metavar="OUT", required=True, help="where to write the result; may be the input"
    )
    _format(parser)


def _samples(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sample",
        dest="samples",
        metavar="PATH",
        help="compare the whole model on these inputs: .npz, .npy, .pb, .bin, a folder of those, or Polygraphy's JSON",
        **_REPEATED,
    )


def _assume(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--assume",
        metavar="FACT",
        help="what holds of all inputs: usual (nonempty, matching and finite), names, or a fact such as 'seq>=1'",
        **_REPEATED,
    )


def _checks(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-verify",
        dest="verify",
        action="store_false",
        help="skip the numeric checks; the structural ones always run",
    )
    parser.add_argument(
        "--require-verified",
        action=argparse.BooleanOptionalAction,
        help="undo a rewrite that cannot be checked (the default)",
    )
    parser.add_argument(
        "--save-failure", metavar="DIR", help="write the region and the input of a refused rewrite there, to replay"
    )
    _samples(parser)
    _assume(parser)


def _running(parser: argparse.ArgumentParser, on_error: str = "stop") -> None:
    _checks(parser)
    parser.add_argument(
        "--on-error",
        choices=("stop", "skip"),
        default=on_error,
        help="stop, or undo the failed rewrite and go on (default: %(default)s)",
    )
    parser.add_argument(
        "--fusion-switch-file",
        "--fusion_switch_file",
        metavar="FILE",
        help="GE's JSON file that turns passes on and off",
    )
    parser.add_argument(
        "--optimization-switch", "--optimization_switch", metavar="A:on;B:off", help="switches that override the file's"
    )
    dumps = parser.add_argument_group("dumps", "Each overrides GE's variable of that name, and turns dumps on.")
    dumps.add_argument("--dump-ge-graph", metavar="N", help="1: everything; 2: no weights (default); 3: structure")
    dumps.add_argument(
        "--dump-graph-level",
        metavar="L",
        help="1: all stages; 2: the trustlist (default); 3: the last; 4: the first; or A|B",
    )
    dumps.add_argument("--dump-graph-path", metavar="DIR", help="where to make the dump folder")
    dumps.add_argument(
        "--dump-graph-format", metavar="F", help="any of ge_proto|onnx|readable (default: the first two)"
    )


def _preparing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape", metavar="NAME=N,128", help="set an input's shape, and infer the rest again", **_ASSIGNMENTS
    )
    parser.add_argument("--dim", metavar="NAME=SIZE", help="fix or rename a named size on every input", **_ASSIGNMENTS)
    parser.add_argument(
        "--batch",
        metavar="N",
        help="a number or a name: the first dim of the inputs, and of the constants that hold it",
    )
    parser.add_argument("--opset", metavar="N", type=int, help="raise an ONNX model's opset first")


def _optimizing(parser: argparse.ArgumentParser) -> None:
    _passes(parser, required=False)
    parser.add_argument("--skip", metavar="NAME", help="leave a pass out", **_NAMES)
    _running(parser, "skip")
    _preparing(parser)
    parser.add_argument(
        "--dtype",
        metavar="[NAME=]DTYPE",
        help="take one input, or all floating-point ones, in this dtype",
        type=optional_assignment,
        **_REPEATED,
    )
    parser.add_argument("--out-nodes", metavar="NAME", help="make these tensors or nodes the outputs", **_NAMES)
    parser.add_argument(
        "--output-type",
        metavar="[NAME=]DTYPE",
        help="give one output, or all, this dtype",
        type=optional_assignment,
        **_REPEATED,
    )


def _results(parser: argparse.ArgumentParser) -> None:
    _output(parser)
    parser.add_argument("--require-match", action="store_true", help="fail if a named pass rewrites nothing")
    parser.add_argument(
        "--fusion-result",
        metavar="FILE",
        nargs="?",
        const="fusion_result.json",
        help="write each pass's counts, as GE does (default: %(const)s)",
    )
