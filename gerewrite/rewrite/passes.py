"""What a pass is: a named function, with a claim of what it preserves."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

from gerewrite.analysis.samples import Sample, fitted
from gerewrite.errors import EditError, PluginError, UsageError, suggest
from gerewrite.ir import edits
from gerewrite.ir.desc import Array
from gerewrite.ir.graph import Graph, check_own
from gerewrite.ir.internals import dialect_of, journal_of, shown_name_of, state_of, stream_of
from gerewrite.ir.journal import SourceLine
from gerewrite.ir.node import Node
from gerewrite.rewrite.report import Remark
from gerewrite.rewrite.target import ChosenTarget

STAGES = (
    "before_infer_shape",
    "after_infer_shape",
    "after_builtin_fusion",
    "after_origin_graph_optimize",
    "after_assign_logic_stream",
)
STREAM_STAGE = STAGES[-1]
CLAIMS = ("values", "signature", "structure")


class PassOptions(TypedDict, total=False):
    """The keywords that every kind of pass takes."""

    preserves: Literal["values", "signature", "structure"]
    subgraphs: bool
    tolerance: float
    opt_in: bool
    after: Pass | str | Iterable[Pass | str]
    before: Pass | str | Iterable[Pass | str]


class RuleOptions(PassOptions, total=False):
    """The further keywords of a rule."""

    only: Callable[[Node], bool]
    when: Callable[[Graph, Context], None]


class Pass:
    """What `graph_pass` and `rule` make of a function. Hooks return these, and `apply` takes them."""

    # The one dialect that it is written for, if it is not for all.
    dialect: str | None = None
    _OPTIONS: Collection[str] = PassOptions.__annotations__

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        if isinstance(function, Pass) or not callable(function):
            raise PluginError(f"a pass is made of a function, not of {function!r}; options are keywords")
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        code = getattr(inspect.unwrap(function), "__code__", None)
        self.site = code and SourceLine(code.co_filename, code.co_firstlineno)
        self.parameters = inspect.signature(function).parameters
        for key in options:
            if key not in self._OPTIONS:
                raise self._error(f"there is no option {key!r}{suggest(key, self._OPTIONS)}")
        self.preserves: str = options.get("preserves", "values")
        if self.preserves not in CLAIMS:
            raise self._error(
                f"preserves= is one of {CLAIMS}, not {self.preserves!r}{suggest(str(self.preserves), CLAIMS)}"
            )
        self.tolerance: float = options.get("tolerance") or 0.0
        if not isinstance(self.tolerance, int | float) or not self.tolerance >= 0:
            raise self._error(f"tolerance= is a number that is not negative, not {self.tolerance!r}")
        self.subgraphs = bool(options.get("subgraphs", True))
        self.opt_in = bool(options.get("opt_in", False))
        self.after, self.before = (self._names(options.get(key, ())) for key in ("after", "before"))

    @property
    def summary(self) -> str:
        """The first line of the function's docstring."""
        return (inspect.getdoc(self.function) or "").partition("\n")[0]

    def _error(self, problem: str) -> PluginError:
        """An error in the pass's definition."""
        where = f"{self.site}: " if self.site else ""
        return PluginError(f"{where}pass {self.name!r}: {problem}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the bare function, unchecked, as one pass may call another."""
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<pass {self.name}>"

    def _names(self, passes: object) -> tuple[str, ...]:
        listed = list(passes) if isinstance(passes, Iterable) and not isinstance(passes, str) else [passes]
        names = [each.name if isinstance(each, Pass) else each for each in listed if isinstance(each, Pass | str)]
        if len(names) < len(listed):
            raise self._error(f"after= and before= take passes or their names, not {passes!r}")
        return tuple(names)


class GraphPass(Pass):
    """A function that edits a whole graph."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        super().__init__(function, options)
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise self._error("it is a generator or a coroutine, so calling it would do nothing")
        keywords = {"context": None} if "context" in self.parameters else {}
        try:
            inspect.signature(function).bind(None, **keywords)
        except TypeError:
            raise self._error("a graph pass takes (graph) or (graph, context)") from None

    def run(self, graph: Graph, context: Context) -> None:
        """Call the function on one graph."""
        result = self.function(graph, context=context) if "context" in self.parameters else self.function(graph)
        if isinstance(result, Graph) and result is not graph:
            raise EditError("a pass edits its graph in place; another graph that it returns is not used")


@overload
def graph_pass(function: Callable[..., object], /, **options: Unpack[PassOptions]) -> Pass: ...
@overload
def graph_pass(**options: Unpack[PassOptions]) -> Callable[[Callable[..., object]], Pass]: ...
def graph_pass(
    function: Callable[..., object] | None = None, /, **options: Unpack[PassOptions]
) -> Pass | Callable[[Callable[..., object]], Pass]:
    """Make a pass of `function(graph)` or `function(graph, context)`, which edits the graph in place.

    `preserves` is what is checked when it returns: `"values"`, `"signature"` or `"structure"`.
    """
    if function is None:
        return functools.partial(GraphPass, options=options)
    return GraphPass(function, options)


class Context:
    """What a pass is told of its run: `stage`, `options` from `--option KEY=VALUE`, and its target.

    `target` is that target's name, `max_rank` its limit on ranks, and `soc_version` the chip, if it has those.
    """

    def __init__(
        self,
        graph: Graph,
        stage: str,
        options: Mapping[str, str],
        streams: Mapping[Node, int] | None = None,
        target: ChosenTarget | None = None,
        samples: Sequence[Sample] = (),
    ) -> None:
        self._samples = samples
        self._remarks: list[Remark] = []
        self._target = target or ChosenTarget()
        self.target = self._target.name
        self.max_rank = self._target.max_rank
        self.soc_version = self._target.soc_version
        self._streams = streams or {}
        self.stage = stage
        self.options = options
        self._graph = graph
        self._highest: int | None = None

    @property
    def samples(self) -> list[Mapping[str, Array]]:
        """The user's `--sample` inputs by name, in the dtypes that the model takes now. `evaluate` runs on them."""
        return [fitted(sample, self._graph).arrays for sample in self._samples]

    def assumes(self, word: str) -> bool:
        """Whether the user has assumed `"nonempty"`, `"matching"`, `"finite"` or `"names"`."""
        return word in state_of(self._graph).types.inference_context.words

    def is_for(self, target: str) -> bool:
        """Whether the run's target has this name, or is based on one that has."""
        return any(each.name == target for each in self._target.lineage)

    def objection(self, node: Node) -> str | None:
        """Why the target would refuse or misread a node, if it would."""
        return next((each.reason for each in self._target.refusals(node)), None)

    def remark(self, text: str, nodes: Iterable[Node] = ()) -> None:
        """Add a line to the pass's report, with the nodes that it is about. A pass that is undone leaves none."""
        self._remarks.append(Remark(text, list(map(shown_name_of, nodes))))

    def get_stream_id(self, node: Node) -> int:
        """The node's stream, or -1 if it has none."""
        self._require_stream_stage()
        if (stream := stream_of(node)) is not None:
            return stream
        return self._streams[node] if node in self._streams else dialect_of(self._graph).stream_id(node)

    def set_stream_id(self, node: Node, stream_id: int) -> None:
        """Move a node to a stream that exists or has been allocated."""
        check_own(self._graph, node)
        if not isinstance(stream_id, int) or not 0 <= stream_id <= self._highest_stream():
            raise EditError(
                f"stream {stream_id!r} for {node.label} has not been allocated; the highest is {self._highest}"
            )
        # At this hook the graph is locked against every edit but this one.
        journal = journal_of(self._graph)
        with journal.read_only(None):
            if stream_id != self.get_stream_id(node):
                edits.set_stream(node, stream_id)

    def allocate_next_stream_id(self) -> int:
        """A stream that nothing uses yet."""
        self._highest = self._highest_stream() + 1
        return self._highest

    def _highest_stream(self) -> int:
        self._require_stream_stage()
        if self._highest is None:
            self._highest = max([0, *map(self.get_stream_id, self._graph.get_all_nodes())])
        return self._highest

    def _require_stream_stage(self) -> None:
        if self.stage != STREAM_STAGE:
            raise EditError(f"streams exist only at the hook run_custom_pass_{STREAM_STAGE}")


def require_dialect(item: Pass, graph: Graph) -> None:
    """Refuse a graph that the pass is not written for."""
    if item.dialect not in (None, graph.dialect):
        raise UsageError(
            f"pass {item.name!r} is written for GE's graphs, and this one is of the {graph.dialect} dialect; "
            "first run `gerewrite convert model.onnx model.air --dialect ge`"
        )


def target_of(context: Context) -> ChosenTarget:
    """All that is known of the run's target."""
    return context._target  # noqa: SLF001


def take_remarks(context: Context) -> list[Remark]:
    """The remarks made since this was last called."""
    remarks = context._remarks  # noqa: SLF001
    context._remarks = []  # noqa: SLF001
    return remarks
