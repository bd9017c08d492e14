"""The command line's grammar. It imports nothing heavy, so that `--help` is quick."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gerewrite import __version__, options
from gerewrite.commands.keywords import with_recipe
from gerewrite.errors import UsageError, suggest
from gerewrite.files import read_log
from gerewrite.options import Option, declared

_EPILOG = "exit status: 0 done; 1 a pass, check or comparison failed; 2 wrong usage or unreadable input"


class _Parser(argparse.ArgumentParser):
    def _check_value(self, action: argparse.Action, value: object) -> None:
        """Refuse what is not among the choices, as argparse does, and name the nearest one."""
        try:
            super()._check_value(action, value)
        except argparse.ArgumentError as error:
            hint = suggest(str(value), map(str, action.choices or ()))
            raise argparse.ArgumentError(action, error.message + hint) from None


def build_parser() -> argparse.ArgumentParser:
    """The parser. Each command's `handler` is `module.function` within this package."""
    parser = _Parser(
        prog="gerewrite",
        description="Write, test and apply graph passes for ONNX models and GE graphs.",
        epilog=_EPILOG,
    )
    parser.add_argument("--version", action="version", version=f"gerewrite {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(handler: str, summary: str, accepted: Mapping[str, Option] = {}) -> argparse.ArgumentParser:
        name = handler.partition(".")[2]
        sub = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", epilog=_EPILOG, allow_abbrev=False
        )
        sub.set_defaults(handler=handler, accepted=accepted, keywords={})
        sub.add_argument("--json", action="store_true", help="print one JSON object, and nothing else")
        _add_options(sub, accepted)
        return sub

    for handler, summary, group in (
        ("apply", "run the named passes, each at its stage, and change nothing else", options.ApplyOptions),
        ("optimize", "run all stages, with every pass that preserves values", options.OptimizeOptions),
    ):
        sub = command(f"pass_commands.{handler}", summary, declared(group, "passes"))
        _input(sub)
        _output(sub)

    sub = command(
        "summary_command.summary",
        "optimize, then estimate streams and memory as GE would plan them",
        declared(options.SummaryOptions, "passes"),
    )
    _input(sub)
    sub.add_argument("other", metavar="OTHER", nargs="?", help="a second model, to show beside the first")
    sub.add_argument("--compare", action="store_true", help="show the model without and with the named passes")
    sub.add_argument("--all", action="store_true", help="list every tensor that is alive at the peak")

    sub = command(
        "pass_commands.explain",
        "say where a pass fires, and why not elsewhere",
        declared(options.ExplainOptions, "passes"),
    )
    _input(sub)
    sub.add_argument("--all", action="store_true", help="list every site")

    sub = command(
        "inspection_commands.diff", "compare the structure or the results of two models", declared(options.DiffOptions)
    )
    sub.add_argument("first", metavar="A", help="a model; or a folder of dumps, to compare each stage with the last")
    sub.add_argument("second", metavar="B", nargs="?", help="another model")
    sub.add_argument("--all", action="store_true", help="list every difference")

    sub = command(
        "profile_command.profile", "show the work and the time of each node", declared(options.ProfileOptions)
    )
    sub.add_argument("first", metavar="MODEL", help="an ONNX, GE or Caffe model")
    sub.add_argument("second", metavar="B", nargs="?", help="a second model, to show what it has gained")
    sub.add_argument("--all", action="store_true", help="list every node, operator and block")

    command("list_commands.passes", "list the passes, with their stages and plugins", declared(options.Load))
    command("list_commands.targets", "list the targets, and the rules that lower nodes", declared(options.Load))
    command("list_commands.stages", "list GE's stages, and what runs at each", declared(options.Load))

    sub = command("inspection_commands.info", "show a model's counts, inputs and outputs", declared(options.Prepare))
    _input(sub)
    sub.add_argument("--graph", action="store_true", help="print the graph itself, as GE's readable dump")

    sub = command(
        "inspection_commands.check",
        "list what makes a model invalid, or what a target would refuse",
        declared(options.CheckOptions),
    )
    _input(sub)

    sub = command(
        "conversion_commands.convert",
        "write a model in another file format",
        declared(options.ConvertOptions, "dialect"),
    )
    _input(sub)
    sub.add_argument(
        "output", metavar="OUT", help="the suffix names the format: .onnx, .onnxtxt, .air, .txt, .pbtxt, .json"
    )
    _format(sub)

    sub = command(
        "conversion_commands.extract",
        "cut a region out of a model, with its shapes and constants",
        declared(options.ExtractOptions, "nodes"),
    )
    _input(sub)
    _output(sub)

    sub = command("conversion_commands.join", "make one model that runs A, then B", declared(options.Checks, "connect"))
    sub.add_argument("first", metavar="A", help="the model that runs first")
    sub.add_argument("second", metavar="B", help="the model that takes its results")
    _output(sub)

    sub = command(
        "view_command.view",
        "show a model, or what has changed in it, as an offline page",
        declared(options.ViewOptions, "passes"),
    )
    sub.add_argument("input", metavar="IN", nargs="?", help="a model or a folder of dumps; without one, choose it")
    sub.add_argument("other", metavar="B", nargs="?", help="a second model, to show what has changed")
    sub.add_argument("-o", "--output", metavar="OUT.html", help="save the page, and do not open it")
    _member(sub)

    sub = command("script_command.run", "run a Python script in which `import ge` works")
    sub.add_argument("script", metavar="SCRIPT", help="a script that is written against GE's Python API")
    sub.add_argument("arguments", metavar="ARG", nargs=argparse.REMAINDER, help="what the script gets in sys.argv")

    # Each command so far may meet a GE graph.
    for each in commands.choices.values():
        each.add_argument(
            "--prototypes",
            metavar="PATH",
            action="append",
            help="GE operator prototypes: a REG_OP header, msopgen's JSON, a folder of them or a CANN install",
        )

    sub = command("setup_commands.new", "start a plugin package, with a rule and passing tests")
    sub.add_argument("name", metavar="NAME", help="the package's name, and the folder to create")

    sub = command("setup_commands.completion", "print a script for tab completion")
    sub.add_argument("shell", choices=("bash", "zsh", "fish", "powershell"), help="the shell that will run it")
    return parser


def _add_options(parser: argparse.ArgumentParser, accepted: Mapping[str, Option]) -> None:
    """The flags have no defaults, so that one which is not given leaves the choice to the recipe."""
    for name, option in accepted.items():
        if not option.flags:
            continue
        action: Any = parser.add_argument(
            *option.flags, dest=name, default=argparse.SUPPRESS, help=option.help, **option.form.parsing
        )
        action.metavar = option.metavar
        action.choices = option.choices
        if name in ("passes", "skip"):
            action.completer = _installed_passes


def _installed_passes(**_: object) -> list[str]:
    """Pressing Tab must not run a plugin that is named on the line."""
    from gerewrite.plugins.registry import Registry

    return sorted({each.item.name for each in Registry([]).visible()})


def _input(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN", help="an ONNX, GE or Caffe model; the format is told by content")
    _member(parser)


def _member(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--member", metavar="NAME", help="which model of an .om that holds several")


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


def keywords_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """The Python keywords for the flags that were given, and for the recipe's other options."""
    accepted = arguments.accepted
    given = {name: accepted[name].form.from_flag(value) for name, value in vars(arguments).items() if name in accepted}
    if given.get("require_verified") and given.get("verify") is False:
        raise UsageError("--require-verified needs the numeric checks, which --no-verify turns off")
    keywords = with_recipe(given, accepted)
    keywords.pop("recipe", None)
    # The outputs are checked before the samples are read.
    for sample in keywords.get("samples", ()):
        read_log.note(Path(sample))
    return keywords
