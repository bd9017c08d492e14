"""Every option, declared once. The flags, the Python keywords, the keys of a recipe and the reference come from here.

To add an option, add a line to a group. A group is a `TypedDict`, so that editors and type checkers know the keywords
too. This module imports neither NumPy nor onnx, which keeps `--help` quick.
"""

import argparse
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypeAlias, TypedDict

from gerewrite.errors import UsageError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from gerewrite.analysis.samples import Samples
    from gerewrite.ir.desc import Array
    from gerewrite.rewrite.passes import Pass
    from gerewrite.rewrite.target import Target

FileName: TypeAlias = str | PathLike[str]
Names: TypeAlias = str | Iterable[str]
# A class is a pass that is written against GE's API.
Passes: TypeAlias = "Pass | str | type | Iterable[Pass | str | type]"
Plugins: TypeAlias = Iterable[FileName | ModuleType]
# The shape of each input, by name: a sequence of sizes and names, or text such as "N,128".
Shapes: TypeAlias = Mapping[str, Any]
DTypes: TypeAlias = "Mapping[str, DTypeLike] | DTypeLike | None"
Pairs: TypeAlias = list[tuple[str, str]]


class Form(NamedTuple):
    """How a value is written: in a recipe, and on the command line."""

    # Its type in a recipe, and that type in words.
    toml: Any
    description: str
    # What `add_argument` needs to parse the flag, and what makes the keyword's value of the result.
    parsing: Mapping[str, Any] = {}
    from_flag: Callable[[Any], Any] = lambda value: value
    # For a path: where it leads, from the folder of the recipe.
    locate: Callable[[Path, str], str] | None = None


class Option(NamedTuple):
    """`usage` is the flags, then the name of their value. Without it, the option is only a Python keyword."""

    usage: str
    help: str
    form: Form = Form(str, "a string")
    default: Any = None
    choices: Sequence[str] | None = None

    @property
    def flags(self) -> list[str]:
        """Its spellings on the command line."""
        return [word for word in self.usage.split() if word.startswith("--")]

    @property
    def metavar(self) -> str | None:
        """What `--help` calls its value."""
        return next((word for word in self.usage.split() if not word.startswith("--")), None)


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


def _optional_assignment(text: str) -> tuple[str, str]:
    """A value without a name gets the empty name."""
    name, _, value = text.rpartition("=")
    return name, value


def _grouped(pairs: Pairs) -> dict[str, list[str]]:
    return {name: [value for other, value in pairs if other == name] for name, _ in pairs}


def _profiles(pairs: Pairs) -> list[dict[str, str]]:
    """An input that is given once has that shape in every profile."""
    shapes = _grouped(pairs)
    count = max(map(len, shapes.values()))
    if uneven := [name for name, texts in shapes.items() if len(texts) not in (1, count)]:
        raise UsageError(f"--shape: {uneven[0]!r} needs one shape, or one for each of the {count} profiles")
    return [{name: texts[k % len(texts)] for name, texts in shapes.items()} for k in range(count)]


def _split(texts: list[str]) -> list[str]:
    """`atc` takes its list as "A;B"."""
    return [name for text in texts for name in text.split(";") if name]


def _path_in(folder: Path, text: str) -> str:
    return str(folder / text)


def _sample_in(folder: Path, text: str) -> str:
    """One sample may be several files, with commas between."""
    parts = [text] if (folder / text).exists() else text.split(",")
    return ",".join(_path_in(folder, part.strip()) for part in parts)


def _plugin_in(folder: Path, text: str) -> str:
    is_module = text.replace(".", "_").isidentifier() and not text.endswith(".py") and not (folder / text).exists()
    return text if is_module else _path_in(folder, text)


def is_target_file(target: FileName) -> bool:
    """Whether `--target` is given a path, rather than a name."""
    return isinstance(target, PathLike) or target.lower().endswith(".toml") or "/" in target or "\\" in target


def _target_in(folder: Path, text: str) -> str:
    return _path_in(folder, text) if is_target_file(text) else text


_ASSIGNMENTS = {"action": "append", "type": _assignment}
_SHAPES = dict[str, str | list[int | str]]

SWITCH = Form(bool, "true or false", {"action": argparse.BooleanOptionalAction})
INTEGER = Form(int, "a whole number", {"type": int})
NUMBER = Form(int | float, "a number", {"type": float})
NUMBER_OR_TEXT = Form(int | str, "a whole number or a string")
PATH = Form(str, "a path", locate=_path_in)
# The flag of a list can be given again, and that of names takes several at once too.
LIST = Form(str | list[str], "a list of strings", {"action": "append"})
NAMES = Form(str | list[str], "a list of names", {"action": "extend", "nargs": "+"})
PATHS = LIST._replace(description="a list of paths", locate=_path_in)
TABLE = Form(dict[str, str], "a table of strings", _ASSIGNMENTS, dict)
ONE_OR_TABLE = Form(
    str | dict[str, str], "a string, or a table of strings", {"action": "append", "type": _optional_assignment}, dict
)
SIZES = Form(dict[str, int | str], "a table of sizes, such as { seq = 128 }", _ASSIGNMENTS, dict)
SHAPES = Form(_SHAPES, 'a table of shapes, such as { x = ["N", 128] }', _ASSIGNMENTS, dict)
PROFILES = Form(_SHAPES | list[_SHAPES], f"{SHAPES.description}, or a list of such tables", _ASSIGNMENTS, _profiles)
CONNECTIONS = Form(dict[str, str | list[str]], "a table of names, or of lists of names", _ASSIGNMENTS, _grouped)
SWITCHES = Form(str | dict[str, bool | str], "a table of true and false")


@dataclass(frozen=True)
class DumpOptions:
    """Each field overrides one of GE's variables. Setting any of them turns dumps on, by default without weights."""

    content: Annotated[
        int | str | None,
        Option("--dump-ge-graph N", "dump 1: everything; 2: no weights (default); 3: the structure", NUMBER_OR_TEXT),
    ] = None
    level: Annotated[
        int | str | None,
        Option(
            "--dump-graph-level L",
            "dump 1: all stages; 2: GE's main ones (default); 3: the last; 4: the first; or names, as A|B",
            NUMBER_OR_TEXT,
        ),
    ] = None
    path: Annotated[FileName | None, Option("--dump-graph-path DIR", "where to make the dump folder", PATH)] = None
    format: Annotated[
        str | None, Option("--dump-graph-format F", "dump any of ge_proto|onnx|readable (default: the first two)")
    ] = None


class Positional(TypedDict, total=False):
    """Options that a Python function names in its signature, since they can be given by position."""

    passes: Annotated[Passes, Option("--pass NAME", "the passes to run, each as NAME or PLUGIN:NAME", NAMES)]
    dialect: Annotated[str | None, Option("--dialect", "translate to this dialect", choices=("ge", "onnx"))]
    nodes: Annotated[Names, Option("--node NAME", "keep these nodes", NAMES)]
    connect: Annotated[
        Mapping[str, Names] | None,
        Option(
            "--connect OUTPUT=INPUT",
            "feed an input of B from an output, or an input, of A (default: by name, or else by position)",
            CONNECTIONS,
        ),
    ]


class Recipe(TypedDict, total=False):
    """Every command that has options can read them from a file."""

    recipe: Annotated[
        FileName | None, Option("--recipe FILE.toml", "read options from this file; those that are given here win")
    ]


class Inputs(Recipe, total=False):
    """What the user knows of the model's inputs."""

    samples: Annotated[
        "Samples",
        Option(
            "--sample PATH",
            "compare the whole model on these inputs: .npz, .npy, .pb, .bin, a folder of those, or Polygraphy's JSON",
            PATHS._replace(locate=_sample_in),
            default=(),
        ),
    ]
    assume: Annotated[
        Names,
        Option(
            "--assume FACT",
            "what holds of all inputs: usual (nonempty, matching and finite), names, or a fact: 'seq>=1', '0<=ids<9'",
            LIST,
            default=(),
        ),
    ]


class Checks(Inputs, total=False):
    """How a change is checked. Every command that changes a model takes these."""

    verify: Annotated[
        bool, Option("--verify", "compare results (the default); the structure is always checked", SWITCH, default=True)
    ]
    require_verified: Annotated[
        bool, Option("--require-verified", "refuse a change that cannot be checked (the default)", SWITCH, default=True)
    ]


class _Resize(Recipe, total=False):
    opset: Annotated[int | None, Option("--opset N", "raise or lower an ONNX model's opset first", INTEGER)]
    dims: Annotated[
        Mapping[str, int | str] | None, Option("--dim NAME=SIZE", "fix or rename a named size on every input", SIZES)
    ]
    batch: Annotated[
        int | str | None,
        Option("--batch N", "a number or a name for the inputs' first dim, and constants that hold it", NUMBER_OR_TEXT),
    ]


class Prepare(_Resize, total=False):
    """What is done to a model before anything else, in this order."""

    shapes: Annotated[
        Shapes | None, Option("--shape NAME=N,128", "set an input's shape, and infer the rest again", SHAPES)
    ]


class Load(Recipe, total=False):
    """Where passes come from, besides the installed plugins."""

    plugins: Annotated[
        Plugins,
        Option(
            "--plugin FILE",
            "load a plugin: a file, a package folder or a module",
            PATHS._replace(locate=_plugin_in),
            default=(),
        ),
    ]


class Lower(Load, total=False):
    """Where the model will run. It is lowered until that backend takes it."""

    target: Annotated[
        "FileName | Target",
        Option(
            "--target NAME|FILE.toml",
            "where the model will run: onnx (the default), onnxruntime, onnxruntime-cpu, ascend, a plugin's or a file",
            Form(str, "a name or a path", locate=_target_in),
            default="onnx",
        ),
    ]
    without: Annotated[
        Names,
        Option("--without NAME", "leave no operator of this type or domain, or no tensor of this dtype", LIST, ()),
    ]
    approximate: Annotated[
        Names, Option("--approximate NAME", "lower this operator inexactly if need be, and report the error", LIST, ())
    ]
    soc_version: Annotated[str | None, Option("--soc-version --soc_version NAME", "the Ascend chip, as atc names it")]


class Select(Lower, Checks, total=False):
    """What passes are told, and what they must keep."""

    options: Annotated[Mapping[str, str] | None, Option("--option KEY=VALUE", "a value for context.options", TABLE)]
    preserves: Annotated[
        str | Mapping[str, str] | None,
        Option(
            "--preserves [PASS=]CLAIM",
            "what a pass, or each that uses GE's API, must keep: values, signature or structure",
            ONE_OR_TABLE,
        ),
    ]


class Run(Select, total=False):
    """How passes are run."""

    save_failure: Annotated[
        FileName | None,
        Option("--save-failure DIR", "write the nodes and the input of a refused rewrite there, to replay", PATH),
    ]
    on_error: Annotated[
        Literal["stop", "skip"],
        Option(
            "--on-error",
            "stop, or undo the failed rewrite and go on (default: apply stops, and optimize goes on)",
            default="stop",
            choices=("stop", "skip"),
        ),
    ]
    switch_file: Annotated[
        FileName | None,
        Option("--fusion-switch-file --fusion_switch_file FILE", "GE's JSON file that turns passes on and off", PATH),
    ]
    switches: Annotated[
        str | Mapping[str, bool] | None,
        Option("--optimization-switch --optimization_switch A:on;B:off", "switches that override the file's", SWITCHES),
    ]
    dump: Annotated[DumpOptions | None, Option("", "which stages to dump, and how; see `DumpOptions`")]
    progress: Annotated[
        Callable[[float, str], None] | None, Option("", "is called with the share of the work done, and the stage")
    ]


class Record(TypedDict, total=False):
    """What is done with the report of a run."""

    require_match: Annotated[
        bool, Option("--require-match", "fail if a named pass rewrites nothing", SWITCH, default=False)
    ]
    fusion_result: Annotated[
        FileName | None,
        Option(
            "--fusion-result FILE",
            "write each pass's counts, as GE does; the flag alone writes fusion_result.json",
            PATH._replace(parsing={"nargs": "?", "const": "fusion_result.json"}),
        ),
    ]


class Stages(Run, total=False):
    """What a run through all the stages takes besides."""

    skip: Annotated[Passes, Option("--skip NAME", "leave these passes out", NAMES, default=())]
    dtypes: Annotated[
        DTypes, Option("--dtype [NAME=]DTYPE", "the dtype of one input, or of all floating-point ones", ONE_OR_TABLE)
    ]
    outputs: Annotated[
        Sequence[str],
        Option(
            "--out-nodes NAME", "make these tensors or nodes the outputs", NAMES._replace(from_flag=_split), default=()
        ),
    ]
    output_types: Annotated[
        DTypes, Option("--output-type [NAME=]DTYPE", "the dtype of one output, or of all", ONE_OR_TABLE)
    ]


class _Placement(TypedDict, total=False):
    stage: Annotated[str | None, Option("", "the stage at which pass objects run")]


class ApplyOptions(Run, Prepare, Record, _Placement):
    """The keywords of `apply`."""


class OptimizeOptions(Stages, Prepare, Record):
    """The keywords of `optimize`."""


class ExplainOptions(Select, Prepare):
    """The keywords of `explain`."""


class Timing(TypedDict, total=False):
    """How a model is timed."""

    runs: Annotated[int, Option("--runs N", "time this many runs (default: 15); 0 only counts", INTEGER, 15)]
    threads: Annotated[int, Option("--threads N", "onnxruntime's threads (default: 1); 0 is all the cores", INTEGER, 1)]


class ViewOptions(OptimizeOptions, Timing, total=False):
    """The keywords of `view`."""

    optimize: Annotated[bool, Option("--optimize", "run `optimize`, and show its rewrites", SWITCH, False)]
    color: Annotated[
        Names, Option("--color BY", "colour the nodes by time, cost, or the error of B against A", LIST, default=())
    ]


class SummaryOptions(Stages, _Resize, total=False):
    """The options of the command `summary`."""

    shapes: Annotated[
        Shapes | Sequence[Shapes] | None,
        Option("--shape NAME=N,128", "set an input's shape; with several, the largest result is reported", PROFILES),
    ]
    subgraph: Annotated[str | None, Option("--subgraph NAME", "summarise this subgraph")]
    optimize: Annotated[
        bool, Option("--optimize", "run all stages (the command's default), not just named passes", SWITCH, False)
    ]


class SummarizeOptions(SummaryOptions, Record, _Placement):
    """The keywords of `summarize`, which include all those of `apply` and `optimize`."""


class CheckOptions(Lower, Prepare, Inputs):
    """The keywords of `check_target`."""


class ConvertOptions(Lower, Checks, Prepare, total=False):
    """The keywords of `convert`."""

    rename: Annotated[Mapping[str, str] | None, Option("--rename OLD=NEW", "rename a tensor or a node", TABLE)]


class ExtractOptions(Checks, Prepare, total=False):
    """The keywords of `extract`."""

    sources: Annotated[Names, Option("--from TENSOR", "make these the inputs (default: the model's)", NAMES, ())]
    targets: Annotated[Names, Option("--to TENSOR", "make these the outputs (default: the model's)", NAMES, ())]


class DiffOptions(Inputs, total=False):
    """The keywords of `diff`."""

    values: Annotated[bool, Option("--values", "run both on the same inputs, and compare the results", SWITCH, False)]
    inputs: Annotated[
        "Mapping[str, Array | FileName] | None",
        Option("--input NAME=FILE.npy", "use this array for an input", TABLE._replace(locate=_path_in)),
    ]
    shapes: Annotated[Shapes | None, Option("--shape NAME=1,128", "give a random input this shape", SHAPES)]
    tolerance: Annotated[float, Option("--tolerance T", "allow this much more than rounding explains", NUMBER, 0.0)]
    node: Annotated[str | None, Option("--node NAME", "list only the stages that changed this node or tensor")]
    layers: Annotated[
        bool, Option("--layers", "with --values, rank the layers by the error that each adds", SWITCH, False)
    ]


class ProfileOptions(Recipe, Timing, total=False):
    """The keywords of `profile`."""

    samples: Annotated[
        "Samples", Option("--sample PATH", "measure on this input", PATHS._replace(locate=_sample_in), default=())
    ]
    shapes: Annotated[Shapes | None, Option("--shape NAME=1,128", "give a random input this shape", SHAPES)]
    dims: Annotated[Mapping[str, int | str] | None, Option("--dim NAME=SIZE", "give a named size this value", SIZES)]


def declared(group: type, *positional: str) -> dict[str, Option]:
    """The options of a group by keyword, after those of `Positional` that are named.

    The fields of `dump` are options of their own, called `dump.level` and so on.
    """
    annotations = {name: Positional.__annotations__[name] for name in positional} | inspect.get_annotations(group)
    found = {name: annotation.__metadata__[0] for name, annotation in annotations.items()}
    if "dump" in found:
        found |= {f"dump.{name}": option for name, option in declared(DumpOptions).items()}
    return found


def only(group: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the options that belong to a group."""
    return {name: value for name, value in options.items() if name in group.__annotations__}


def as_names(names: Names) -> list[str]:
    """One name or several, as a list."""
    return [names] if isinstance(names, str) else list(names)
