"""A rewrite is one edit, which undoes and redoes as its parts would."""

import pytest

from gerewrite import op
from gerewrite.analysis.changes import Changes
from gerewrite.ir import events, replacing
from gerewrite.ir.internals import journal_of
from helpers import DIALECTS, build, ops, snapshot


@pytest.mark.parametrize("dialect", DIALECTS)
def test_readers_move_and_nodes_leave_in_one_edit(dialect):
    model = build(dialect, lambda x: op.Tanh(y := op.Relu(op.Relu(x))) + y, "float32[N]")
    graph, journal = model.graph, journal_of(model.graph)
    inner, outer = graph.find(op.Relu)
    (old,), name = outer.outputs, outer.outputs[0].name
    new = op.Relu(graph.inputs[0])
    before = snapshot(graph)
    with journal as mark:
        replacing.replace([(old, new)], [outer, inner], {new.producer})
        assert [type(entry) for entry in journal.entries[mark:]] == [events.Replace]
        assert sorted(ops(model)) == ["Add", "Relu", "Tanh"]
        assert (new.name == name) == (dialect == "onnx")
        changes = Changes(journal.edits(mark))
        assert set(changes.removed) == {inner, outer}
        assert {node.type for node in changes.rewired} == {"Add", "Tanh"}
        after = snapshot(graph)
        with journal.travelling() as go_to:
            go_to(mark)
            assert snapshot(graph) == before
            go_to(mark + 1)
            assert snapshot(graph) == after
