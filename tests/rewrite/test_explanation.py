"""What `explain` lists, and in which order."""

import gerewrite
from gerewrite import decline, node_rule, op, require, rule
from helpers import build


@rule(lambda x, w, b: op.Relu(op.MatMul(x, w) + b))
def dense(x, b):
    require(x.rank == 2, "not a matrix")
    require(b.is_const, "not a constant")
    return x


def mixed(batch, matrix):
    unrelated = [op.Relu(op.Exp(matrix)) for _ in range(5)]
    return [*unrelated, op.Relu(matrix + matrix), op.Relu(batch @ matrix + matrix), op.Relu(matrix @ matrix + matrix)]


def test_the_nearest_misses_come_first_and_unrelated_nodes_are_counted():
    found = gerewrite.explain(build("onnx", mixed, "float32[2,2,2]", "float32[2,2]"), dense)
    assert [miss.detail[:14] for miss in found.misses] == ["not a constant", "not a matrix", "input 0 of Add"]
    assert found.to_dict()["unrelated"] == 5
    assert "only the type of its root at 5 other nodes" in str(found)
    assert "Exp" not in str(found) + found.text(10)
    assert found.text().count("comes from Exp") == 5


def test_without_nearer_misses_a_few_unrelated_nodes_are_shown():
    found = gerewrite.explain(build("onnx", lambda x: [op.Relu(op.Exp(x)) for _ in range(5)], "float32[2,2]"), dense)
    assert (len(found.misses), len(found.unrelated)) == (3, 2)


def test_a_node_rule_declines_in_words_and_counts_only_its_matches():
    @node_rule(op.Relu, op.Exp, op.Tanh)
    def picky(node):
        if node.type == "Tanh":
            return
        require(node.type == "Relu", "not a Relu", matched=False)
        decline("not today")

    model = build("onnx", lambda x: op.Relu(op.Exp(op.Tanh(x))), "float32[2]")
    misses = [(miss.detail, miss.matched) for miss in gerewrite.explain(model, picky).misses]
    assert misses == [("not today", True), ("the rule returned None", False), ("not a Relu", False)]
    assert gerewrite.apply(model, picky).passes[0].matched == 1
