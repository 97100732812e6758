import json
import re
from dataclasses import replace

import jax.numpy as jnp
import pytest

import jaxsaerl
from jaxsaerl.cli.main import main


def test_meta_test_prints_a_table_or_json(navigation_run, capsys):
    command = ["meta-test", str(navigation_run), "--method", "psne", "--steps", "1"]
    command += ["--test-tasks", "2"]
    assert main([*command, "--json"]) == 0
    result = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert len(result["goals"]) == 2 and result["gradient_steps"] == 15
    assert result["rollouts"] == 20  # navigation is tested with twice the training's
    assert main(command) == 0
    table = capsys.readouterr().out
    for means, intervals in (("returns", "intervals"), ("selected_returns", "selected_intervals")):
        assert f"{result[means][1]:.2f} ± {result[intervals][1]:.2f}" in table


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("maml --tasks cheeta-direction", "Did you mean 'cheetah-direction'"),
        ("mamal --tasks navigation", "Did you mean 'maml'"),
        ("maml --tasks navigation --goal-low -0.2 --goal-high -0.2", "empty goal range"),
        ("maml --tasks navigation --goal-low 0.7", "empty goal range.*--goal-high"),
        ("maml --tasks navigation --rollouts 0", "--rollouts must be"),
        ("maml --tasks navigation --inner-rate nan", "--inner-rate must be"),
        ("maml --tasks navigation --rollouts 100M", "GB of memory.*lower --rollouts"),
        ("maml --tasks navigation --velocity-scale 1", "--velocity-scale is for"),
        ("maml --tasks navigation --initial-std 0", "--initial-std must be"),
        ("maml --tasks navigation --warm-start 1", "Use esnps"),
        ("maml --tasks ant-velocity --physics mujoco --pipeline spring", "--pipeline is for"),
        ("maml --tasks navigation --normalise-observations", "for your own family"),
        ("maml --tasks navigation --depth 3", "Use esnps"),
        ("maml --tasks navigation --physics brax", "--physics is for"),
        ("maml --tasks navigation --inner-steps 0 --first-order", "there are 0"),
        ("maml --tasks navigation --substeps 2", "--substeps is for"),
        ("esnps --tasks navigation --warm-start 1", "Give --iterations 4 or more"),
        ("esnps --tasks navigation --base-iterations 1", "needs --warm-start"),
        ("maml --tasks navigation --start-from nowhere", "is not a run"),
        ("maml --tasks navigation --start-from {run}", "Add --hidden 32"),
        ("maml --tasks navigation --start-from {run} --initial-std 2", "Leave out --initial-std"),
        ("maml --tasks ant-velocity --physics mujoco --start-from {run}", "on the same body"),
    ],
)
def test_bad_training_exits_2_and_writes_nothing(words, message, navigation_run, tmp_path, capsys):
    words = [word.format(run=navigation_run) for word in words.split()]
    assert main(["meta-train", *words, "--iterations", "3", "--out", str(tmp_path / "run")]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--method esnps", "needs specialists.*meta-train esnps --tasks navigation"),
        ("--method best-specialist", "needs specialists"),
        ("--method pnse", "Did you mean 'psne'"),
        ("--sigma 0.1", "does not use --sigma.*--method psne"),
        ("--method esnps --alpha 0.1 --delta 2", "Give one of them"),
        ("--method esnps --alpha 0.1 --delta 1", "Give one of them"),
        ("--sigma 0.01", "does not use --sigma"),
        ("--episodes 10", "does not use --episodes"),
        ("--steps 1 --later-rate 0.1", "has no later step"),
        ("--physics mujoco", "--physics is for"),
        ("--pipeline mjx", "--pipeline is for"),
        ("--test-tasks 1", "--test-tasks must be"),
    ],
)
def test_bad_testing_exits_2(words, message, navigation_run, capsys):
    assert main(["meta-test", str(navigation_run), *words.split()]) == 2
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize("goal", [0.3, [0.1, float("nan")], "north"])
def test_a_bad_goal_is_refused(navigation_run, goal):
    with pytest.raises(jaxsaerl.InputError, match=r"finite numbers of shape \(2,\)"):
        jaxsaerl.adapt(navigation_run, goal)


def simulator(step):
    return jaxsaerl.Simulator(1, lambda key: (jnp.ones(1), jnp.ones(1)), step)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"goals": (1, -1)}, "empty goal range"),
        ({"goals": ()}, "no goal range"),
        ({"horizon": 0}, "horizon 0"),
        ({"simulator": simulator(lambda x, action: (x, x, action))}, "no dictionary"),
        ({"simulator": simulator(lambda x, action: (x[0], x, {}))}, r"state of shape \[\(1,\)"),
        ({"reward": lambda goal, outcome, action: action}, r"`reward` of shape \(1,\)"),
        ({"ends": lambda goal, outcome: jnp.ones(2)}, r"`ends` of shape \(2,\)"),
    ],
)
def test_a_mistaken_family_is_refused(dial, mistake, message, tmp_path):
    with pytest.raises(jaxsaerl.InputError, match=message):
        jaxsaerl.meta_train("maml", replace(dial, **mistake), 1, out=tmp_path / "run")
    assert not any(tmp_path.iterdir())
