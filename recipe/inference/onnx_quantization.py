"""Store an ONNX graph's weights as 8-bit integers, with a scale for each output channel."""

import numpy as np
import onnx_ir as ir

MAX_CODE = 127
MIN_QUANTIZED_SIZE = 1024  # a smaller tensor saves less than its extra node costs
# By operator: the index of its weight among its inputs, and the weight's axis of output channels.
WEIGHT_POSITIONS = {
    "MatMul": (1, 1),
    "Gemm": (1, 0),
    "Transpose": (0, 0),
    "Conv": (1, 0),
    "Gather": (0, 0),
}
# ONNX Runtime also rounds the input of a quantised product, and a power spectrum spans 80 dB.
EXCLUDED_NAME_SUFFIX = "mel.fb"


def _find_channel_axis(weight: ir.Value) -> int | None:
    """Return None if the initializer is not to be quantised."""
    tensor = weight.const_value
    if tensor is None or tensor.dtype != ir.DataType.FLOAT or tensor.size < MIN_QUANTIZED_SIZE:
        return None
    for node, input_index in weight.uses():
        index, axis = WEIGHT_POSITIONS.get(node.op_type, (None, 0))
        if index == input_index and len(tensor.shape) == (4 if node.op_type == "Conv" else 2):
            return axis
    return None


def quantize_weights(graph: ir.Graph) -> None:
    """Replace each weight by a DequantizeLinear node, and drop the optional shape annotations."""
    for name, weight in list(graph.initializers.items()):
        if name.endswith(EXCLUDED_NAME_SUFFIX) or (axis := _find_channel_axis(weight)) is None:
            continue
        assert weight.const_value is not None
        values = weight.const_value.numpy()
        other_axes = tuple(index for index in range(values.ndim) if index != axis)
        scales = abs(values).max(other_axes, keepdims=True).clip(min=1e-30) / MAX_CODE
        arrays = {"codes": np.rint(values / scales).astype(np.int8), "scales": scales.ravel()}
        inputs = [
            ir.val(f"{name}.{kind}", const_value=ir.tensor(array, name=f"{name}.{kind}"))
            for kind, array in arrays.items()
        ]
        for value in inputs:
            graph.register_initializer(value)
        node = ir.node("DequantizeLinear", inputs, {"axis": axis})
        ir.convenience.replace_all_uses_with(weight, node.outputs[0])
        del graph.initializers[name]
        node.outputs[0].name = name
        graph.insert_before(graph[0], node)
    node_outputs = (value for node in graph for value in node.outputs)
    for value in (*graph.initializers.values(), *node_outputs):
        if not value.is_graph_output():
            value.shape = value.type = None
