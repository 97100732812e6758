"""The built-in networks as ONNX nodes, from a policy's observations to its outputs."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxsaerl.exporting.graph import Graph
from jaxsaerl.policies import folded
from jaxsaerl.policies.policy import Context, Policy

_LAYER_NORM_EPSILON = 1e-6  # Flax's.


def _standardised(graph: Graph, policy: Policy, context: Context, x: str) -> str:
    x = graph("Asinh", x) if policy.settings.compress_observations else x
    if context.moments is None:
        return x
    return graph("Div", graph("Sub", x, context.moments.mean), context.moments.scale)


def _dense(graph: Graph, x: str, layer: Mapping[str, Any]) -> str:
    return graph("Gemm", x, *(layer[name] for name in ("kernel", "bias") if name in layer))


def feed_forward(graph: Graph, policy: Policy, vector: jax.Array, context: Context, x: str) -> str:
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


def recurrent(
    graph: Graph, policy: Policy, vector: jax.Array, context: Context, x: str, memory: str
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
