"""An ONNX graph, built node by node. A value is the name of a node's output."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from jaxsaerl import __version__

# The first with LayerNormalization, so that older runtimes can read the file.
_OPSET, _IR_VERSION = 17, 8


def _type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._valid: str | None = None

    def input(self, name: str, dtype: Any, shape: Sequence[int]) -> str:
        """Its first axis, which `shape` leaves out, is the batch."""
        self._inputs.append(helper.make_tensor_value_info(name, _type(dtype), ["batch", *shape]))
        return name

    def output(self, name: str, value: str, dtype: Any, shape: Sequence[int]) -> None:
        self._nodes.append(helper.make_node("Cast", [value], [name], to=_type(dtype)))
        self._outputs.append(helper.make_tensor_value_info(name, _type(dtype), ["batch", *shape]))

    def _value(self, given: Any) -> str:
        if isinstance(given, str):
            return given
        array = np.asarray(given)
        array = array.astype(np.int64 if array.dtype.kind in "iu" else np.float32)
        self._constants.append(numpy_helper.from_array(array, f"constant{len(self._constants)}"))
        return self._constants[-1].name

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Inputs are values, or arrays that become constants."""
        name = f"{operator}{len(self._nodes)}"
        self._nodes.append(
            helper.make_node(operator, [*map(self._value, inputs)], [name], **attributes)
        )
        return name

    def floats(self, value: str) -> str:
        return self("Cast", value, to=_type(np.float32))

    def reshape(self, value: str, shape: Sequence[int]) -> str:
        return self("Reshape", value, [0, *shape])

    def part(self, value: str, start: int, end: int) -> str:
        """Along the last axis."""
        return self("Slice", value, [start], [end], [-1])

    def count(self, flags: str) -> str:
        """The number [batch, 1] of true values in each row."""
        return self("ReduceSum", self.floats(flags), [1])

    def require(self, holds: str) -> None:
        """From here on, a row is valid only if `holds` [batch, 1]."""
        self._valid = self("And", self._valid, holds) if self._valid else holds

    def require_finite(self, rows: str) -> None:
        broken = self("Or", self("IsNaN", rows), self("IsInf", rows))
        self.require(self("Equal", self.count(broken), 0.0))

    def if_valid(self, rows: str, otherwise: Any) -> str:
        return self("Where", self._valid, rows, otherwise)

    def model(self) -> onnx.ModelProto:
        graph = helper.make_graph(
            self._nodes, "policy", self._inputs, self._outputs, self._constants
        )
        model = helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
            producer_name="jaxsaerl",
            producer_version=__version__,
        )
        onnx.checker.check_model(model, full_check=True)
        return model
