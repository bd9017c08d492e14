"""Build Data -> MatrixInverse -> Square from nothing, and dump it into the current folder."""

import numpy as np

from gerewrite import DumpFormat, Graph, Model, TensorDesc, op


def build() -> Graph:
    """The graph of GE's guide. Its Data is an output too."""
    graph = Graph("inverse_square", dialect="ge")
    data = graph.add_node(op.ge.Data, name="data", index=0)
    desc = TensorDesc(np.dtype(np.float32), (3, 3, 3, 3), "NHWC")
    data.update_input_desc(0, desc)
    data.update_output_desc(0, desc)
    inverse = graph.add_node(op.ge.MatrixInverse, name="MatrixInverse")
    square = graph.add_node(op.ge.Square, name="square1")
    graph.add_data_edge(data, 0, inverse, 0)
    graph.add_data_edge(inverse, 0, square, 0)
    return graph.set_inputs([data]).set_outputs([data, square])


if __name__ == "__main__":
    graph = build()
    print(graph)
    for format in (DumpFormat.kTxt, DumpFormat.kReadable):
        print("dumped", graph.dump_to_file(format, suffix="built"))
    Model(graph).save("inverse_square.air")
