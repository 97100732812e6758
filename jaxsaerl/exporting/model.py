"""What `TrainedPolicy` does, as an ONNX model: from raw observations to the simulator's actions."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import onnx

from jaxsaerl.envs import raw
from jaxsaerl.envs.actions import FORBIDDEN, Box, Discrete
from jaxsaerl.envs.base import Environment
from jaxsaerl.exporting import network
from jaxsaerl.exporting.graph import Graph
from jaxsaerl.policies.module import make_policy
from jaxsaerl.policies.saved import SavedPolicy
from jaxsaerl.policies.trained import box_order, one_hot_columns
from jaxsaerl.settings.environment import PolicySettings


def _observations(graph: Graph, layout: Mapping[str, Any], name: str) -> str:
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


def _with_mask(graph: Graph, env: Environment, x: str, mask: str) -> str:
    """`raw.with_mask`."""
    *sides, own = shape = raw.shape_of(env.layout)
    width = raw.masked_shape(shape, env.actions.size)[-1] - own
    padded = graph(
        "Pad", graph.floats(mask), [0, 0, 0, math.prod(sides) * width - env.actions.size]
    )
    return graph("Concat", x, graph.reshape(padded, [*sides, width]), axis=-1)


def _choices(graph: Graph, space: Discrete, outputs: str, mask: str | None, sampled: bool) -> str:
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


def _numbers(graph: Graph, space: Box, outputs: str) -> str:
    """`Box.from_unit`."""
    least, middle, most = space.from_unit(np.array([[-2.0], [0.0], [2.0]], np.float32))
    half = (np.array(space.high) - space.low) / 2
    scaled = graph("Add", graph("Mul", outputs, half), middle)
    return graph("Min", graph("Max", scaled, least), most)


def model_of(saved: SavedPolicy) -> onnx.ModelProto:
    env = Environment.of_spaces(saved.description["spaces"])
    policy, graph = make_policy(PolicySettings.pick(saved.description), env), Graph()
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
        outputs, memory = network.recurrent(graph, policy, *loaded, x, memory)
        state["memory"] = memory, (policy.memory,)
    else:
        outputs = network.feed_forward(graph, policy, *loaded, x)
    graph.require_finite(outputs)
    if isinstance(space, Discrete):
        actions = _choices(graph, space, outputs, mask, bool(policy.settings.sample_actions))
        actions, dtype = (
            graph("Add", graph.if_valid(actions, -1), env.raw.get("first_action", 0)),
            "int64",
        )
    else:
        outputs = outputs if env.raw.get("clipped") else graph("Tanh", outputs)
        actions, dtype = graph.if_valid(_numbers(graph, space, outputs), np.nan), "float32"
    own = env.raw.get("action_shape", space.shape)
    graph.output("actions", graph.reshape(actions, own), dtype, own)
    for name, (value, sides) in state.items():
        after = graph.if_valid(graph("Flatten", value), graph("Flatten", name))
        graph.output(f"next_{name}", graph.reshape(after, sides), np.float32, sides)
    return graph.model()
