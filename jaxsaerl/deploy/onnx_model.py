"""What `TrainedPolicy` does, as an ONNX model: from raw observations to the simulator's actions."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

from jaxsaerl import __version__
from jaxsaerl.base.files import SavedPolicy
from jaxsaerl.envs import raw
from jaxsaerl.envs.base import FORBIDDEN, Box, Discrete, Environment
from jaxsaerl.policies import folded
from jaxsaerl.policies.module import make_policy
from jaxsaerl.policies.policy import Context, Policy
from jaxsaerl.policies.trained import box_order, one_hot_columns
from jaxsaerl.settings.environment import PolicySettings

# The first with LayerNormalization, so that older runtimes can read the file.
_OPSET, _IR_VERSION = 17, 8
_LAYER_NORM_EPSILON = 1e-6  # Flax's.


def _type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class _Graph:
    """Built node by node. A value is the name of a node's output."""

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


def model_of(saved: SavedPolicy) -> onnx.ModelProto:
    env = Environment.of_spaces(saved.description["spaces"])
    policy, graph = make_policy(PolicySettings.pick(saved.description), env), _Graph()
    loaded, space, shape = policy.load(saved), env.actions, env.observation_shape
    x, mask = _observations(graph, env.layout, "observations"), None
    if env.raw.get("masked"):
        if path := raw.mask_path(env.layout):
            mask = graph("Greater", graph("Flatten", ".".join(["observations", *path])), 0.0)
        else:
            mask = graph.input("action_mask", bool, [space.size])
        x = _with_mask(graph, env, x, mask)
    state = {}
    if length := env.raw.get("history"):
        kept = graph.part(graph.input("history", np.float32, shape), shape[-1] // length, shape[-1])
        x = graph("Concat", kept, x, axis=-1)
        state["history"] = x, shape
    if policy.memory:
        memory = graph.input("memory", np.float32, [policy.memory])
        outputs, memory = _recurrent(graph, policy, *loaded, x, memory)
        state["memory"] = memory, (policy.memory,)
    else:
        outputs = _feed_forward(graph, policy, *loaded, x)
    graph.require_finite(outputs)
    if isinstance(space, Discrete):
        actions = _choices(graph, space, outputs, mask, bool(policy.settings.sample_actions))
        first = env.raw.get("first_action", 0)
        actions, dtype = graph("Add", graph.if_valid(actions, -1), first), "int64"
    else:
        outputs = outputs if env.raw.get("clipped") else graph("Tanh", outputs)
        actions, dtype = graph.if_valid(_numbers(graph, space, outputs), np.nan), "float32"
    own = env.raw.get("action_shape", space.shape)
    graph.output("actions", graph.reshape(actions, own), dtype, own)
    for name, (value, sides) in state.items():
        after = graph.if_valid(graph("Flatten", value), graph("Flatten", name))
        graph.output(f"next_{name}", graph.reshape(after, sides), np.float32, sides)
    return graph.model()


def _observations(graph: _Graph, layout: Mapping[str, Any], name: str) -> str:
    """`raw.observations`. Each part of a Dict or Tuple is an input of its own."""
    if "parts" in layout:
        parts = [_observations(graph, part, f"{name}.{key}") for key, part in layout["parts"]]
        flat = graph("Concat", *(graph("Flatten", part) for part in parts), axis=1)
        order = raw.joining_order(layout)
        return flat if order is None else graph("Gather", flat, order, axis=1)
    if "one_hot" in layout:
        count, (numbers, marked) = len(layout["one_hot"]), one_hot_columns(layout)
        given = graph.input(name, np.float32, layout.get("shape", [count] if count > 1 else []))
        ones = graph("Equal", graph("Gather", graph("Flatten", given), numbers, axis=1), marked)
        graph.require(graph("Equal", graph.count(ones), float(count)))
        return graph.floats(ones)
    x = graph("Flatten", graph.input(name, np.float32, layout["shape"]))
    graph.require_finite(x)
    x = x if (order := box_order(layout)) is None else graph("Gather", x, order, axis=1)
    return graph("Mul", graph.reshape(x, raw.shape_of(layout)), float(layout["scale"]))


def _with_mask(graph: _Graph, env: Environment, x: str, mask: str) -> str:
    """`raw.with_mask`."""
    *sides, own = shape = raw.shape_of(env.layout)
    width = raw.masked_shape(shape, env.actions.size)[-1] - own
    padded = graph(
        "Pad", graph.floats(mask), [0, 0, 0, math.prod(sides) * width - env.actions.size]
    )
    return graph("Concat", x, graph.reshape(padded, [*sides, width]), axis=-1)


def _standardised(graph: _Graph, policy: Policy, context: Context, x: str) -> str:
    x = graph("Asinh", x) if policy.settings.compress_observations else x
    if context.moments is None:
        return x
    return graph("Div", graph("Sub", x, context.moments.mean), context.moments.scale)


def _dense(graph: _Graph, x: str, layer: Mapping[str, Any]) -> str:
    return graph("Gemm", x, *(layer[name] for name in ("kernel", "bias") if name in layer))


def _feed_forward(
    graph: _Graph, policy: Policy, vector: jax.Array, context: Context, x: str
) -> str:
    network, activation = policy.network, str(policy.settings.activation).title()
    x = _standardised(graph, policy, context, x)
    if network.convolutions and not network.screen:  # ONNX wants channels first.
        x = graph("Transpose", x, perm=[0, 3, 1, 2])
    layers = folded.fold(network, policy.variables(vector, context), None)
    for index, (kernel, bias, layer_norm) in enumerate(layers):
        x, kernel = graph(activation, x) if index else x, policy.rounded(kernel)
        if index < len(network.convolutions):
            strides = [network.convolutions[index].stride] * 2
            x = graph("Conv", x, kernel.transpose(3, 2, 0, 1), bias, strides=strides)
            continue
        if index and index == len(network.convolutions):
            x = graph("Transpose", x, perm=[0, 2, 3, 1])
        x = graph("Gemm", graph("Flatten", x), kernel, bias)
        if layer_norm:
            gains = layer_norm["scale"], layer_norm["bias"]
            x = graph("LayerNormalization", x, *gains, epsilon=_LAYER_NORM_EPSILON)
    return x


def _recurrent(
    graph: _Graph, policy: Policy, vector: jax.Array, context: Context, x: str, memory: str
) -> tuple[str, str]:
    """The outputs, and the next memory."""
    params = policy.variables(vector, context)["params"]
    x, cell = graph("Flatten", _standardised(graph, policy, context, x)), params["gru"]

    def gate(name: str) -> str:
        both = _dense(graph, x, cell[f"i{name}"]), _dense(graph, memory, cell[f"h{name}"])
        return graph("Sigmoid", graph("Add", *both))

    recalled = graph("Mul", gate("r"), _dense(graph, memory, cell["hn"]))
    new = graph("Tanh", graph("Add", _dense(graph, x, cell["in"]), recalled))
    after = graph("Add", new, graph("Mul", gate("z"), graph("Sub", memory, new)))
    outputs = graph("Concat", after, x, axis=1)
    for index in range(len(policy.network.hidden)):
        outputs = graph(str(policy.settings.activation).title(), outputs) if index else outputs
        outputs = _dense(graph, outputs, params[f"layer{index}"])
    return outputs, after


def _choices(graph: _Graph, space: Discrete, outputs: str, mask: str | None, sampled: bool) -> str:
    if sampled:  # By the Gumbel trick, with the runtime's own random numbers.
        uniform = graph("RandomUniformLike", outputs, low=1e-20, high=1 - 1e-7)
        outputs = graph("Sub", outputs, graph("Log", graph("Neg", graph("Log", uniform))))
    outputs = graph("Where", mask, outputs, FORBIDDEN) if mask else outputs
    chosen = []
    for branch in pairwise(np.cumsum([0, *(space.branches or [space.size])])):
        chosen.append(graph("ArgMax", graph.part(outputs, *branch), axis=1))
        if mask:
            graph.require(graph("Greater", graph.count(graph.part(mask, *branch)), 0.0))
    return graph("Concat", *chosen, axis=1)


def _numbers(graph: _Graph, space: Box, outputs: str) -> str:
    """`Box.from_unit`."""
    least, middle, most = space.from_unit(np.array([[-2.0], [0.0], [2.0]], np.float32))
    half = (np.array(space.high) - space.low) / 2
    scaled = graph("Add", graph("Mul", outputs, half), middle)
    return graph("Min", graph("Max", scaled, least), most)
