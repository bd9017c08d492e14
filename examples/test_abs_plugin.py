from pathlib import Path

import gerewrite
from abs_plugin import abs_before_add

MODEL = Path(__file__).with_name("shift.onnxtxt")


def test_only_the_constant_gets_an_abs():
    model = gerewrite.load(MODEL)

    report = gerewrite.apply(model, [abs_before_add])

    add = model.graph.find_node_by_name("add")
    assert [value.producer.type for value in add.inputs] == ["Abs", "Data"]
    assert report.passes[0].applied == 1
