"""The user's own parts in runs, studies and `Optimiser`, and runs that start from a policy."""

import json
import sys

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from folders import contents, metrics, results
from own_parts import Counting, Head, Linear

import jaxsaerl
from jaxsaerl import InputError
from jaxsaerl.cli.main import main
from jaxsaerl.runs.evaluation import played_settings
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.settings import own

SMALL = {"frames": 2000, "max_episode_frames": 20, "test_episodes": 2}
PARTS = ["--env", "gymnax.environments:CartPole", "--network", "own_parts:Linear(outputs=2)"]
PARTS += ["--embedding", "own_parts:Head", "--surrogate", "own_parts:Counting"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    parts = {"network": Linear(), "embedding": Head(), "surrogate": Counting()}
    jaxsaerl.train("pe-saerl", env=gymnax.make("CartPole-v1"), **parts, **SMALL, out=folder)
    return folder


def test_a_surrogate_is_shown_every_step_and_the_parts_states_are_saved(run, tmp_path):
    parts = {"network": Linear(), "embedding": "none", "surrogate": Counting()}
    frames = jaxsaerl.train("pe-saerl", env="CartPole-v1", **parts, **SMALL, out=tmp_path)["frames"]
    bare, embedded = (np.load(max(x.glob("checkpoints/*.npz"))) for x in (tmp_path, run))
    assert bare["inner/search/surrogate/model"] == frames
    assert embedded["inner/search/surrogate/model/embedding"].any()


def test_named_parts_train_resume_and_evaluate_as_the_objects_do(run, tmp_path, capsys):
    options = [f"--{name}={value}" for name, value in SMALL.items()]
    assert (
        main(["train", "pe-saerl", *PARTS, *options, "--max-seconds=1e-6", f"--out={tmp_path}"])
        == 0
    )
    assert main(["resume", str(tmp_path), *PARTS[:-2]]) == 2
    assert "is your own code" in capsys.readouterr().err
    assert main(["resume", str(tmp_path), *PARTS]) == 0
    assert metrics(tmp_path) == metrics(run)
    capsys.readouterr()
    assert main(["evaluate", str(tmp_path), *PARTS[:4], "--episodes=2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean"] == metrics(run)[-1]["test_return"]


@pytest.mark.parametrize("name", ["planted:Net", "custom:planted:Net", "gymnasium:planted:Env-v0"])
@pytest.mark.parametrize("setting", ["env", "network", "surrogate"])
def test_opening_a_run_never_imports_what_it_names(run, setting, name, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("Net = None")
    monkeypatch.syspath_prepend(tmp_path)
    config = json.loads((run / "config.json").read_text())
    config["settings"] |= {
        "env": "CartPole-v1",
        "network": "mlp",
        "embedding": "none",
        setting: name,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "policy.npz").write_bytes((run / "policy.npz").read_bytes())
    before = contents(tmp_path)
    for function in (jaxsaerl.resume, jaxsaerl.evaluate, jaxsaerl.load_policy):
        with pytest.raises(InputError):
            function(tmp_path)
    assert "planted" not in sys.modules and contents(tmp_path) == before


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        (
            {"network": Linear(3)},
            r"gives \(2, 3\) for 2 observations, and the actions need \(2, 2\)",
        ),
        ({"network": Head()}, "no Flax module"),
        ({"network": Linear(), "hidden": 4}, "its own layers"),
        ({"network": "own_parts:Linear(print(1))"}, "must be plain values"),
        ({"network": "own_parts:Missing"}, "has no attribute 'Missing'"),
        ({"surrogate": Counting("score")}, "one number a code"),
        ({"surrogate": Counting("state"), "embedding": "none"}, "must keep its form"),
        ({"embedding": Head()}, "no use for"),
        ({"embedding": Head(), "surrogate": "none"}, "needs a surrogate that reads codes"),
    ],
)
def test_a_part_that_does_not_fit_is_refused_before_training(parts, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        jaxsaerl.train("pe-saerl", env="CartPole-v1", **parts, **SMALL, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_own_parts_join_a_study(tmp_path):
    (tmp_path / "own.toml").write_text(
        'algorithms = "ces"\nenvs = "own_parts:Dial"\n[settings]\nnetwork = "own_parts:Linear"\n'
        "frames = 100\npopulation = 4\ntest_episodes = 2\n"
    )
    result = jaxsaerl.study(tmp_path / "own.toml", out=tmp_path / "out")
    assert result["runs"][0]["finished"] and not result["failures"]
    assert any(tmp_path.glob("out/*/*/seed0/floors.json"))


def test_a_policy_starts_runs_of_other_algorithms_which_then_need_it_no_more(tmp_path):
    source, settings = tmp_path / "source", {"env": "CartPole-v1", "test_episodes": 4}
    trained = jaxsaerl.train("ces", **settings, frames="60k", population=16, hidden=4, out=source)
    assert trained["test_return"] > 300
    with pytest.raises(InputError, match=r"brings --hidden \[4\]"):
        jaxsaerl.train("ncs", **settings, frames=1, start_from=source, hidden=8, out=tmp_path / "x")
    with pytest.raises(InputError, match="does not fit this network and environment"):
        jaxsaerl.train("ncs", env="Acrobot-v1", frames=1, start_from=source, out=tmp_path / "x")
    for algorithm in ("ncs", "a3c"):
        new = jaxsaerl.train(
            algorithm, **settings, frames=1, start_from=source, out=tmp_path / algorithm
        )
        assert new["test_return"] > 300
    before = results(tmp_path / "ncs")
    (source / "policy.npz").unlink()
    jaxsaerl.resume(tmp_path / "ncs")
    assert results(tmp_path / "ncs") == before and not (tmp_path / "x").exists()


def test_evaluate_takes_another_protocol(tmp_path):
    tiny = {"population": 2, "hidden": 4, "virtual_batch_norm": False, "network": "patch-cnn"}
    jaxsaerl.train(
        "ces", env="Pong", frames=1, **tiny, max_episode_frames=8, test_episodes=1, out=tmp_path
    )
    assert jaxsaerl.evaluate(tmp_path, episodes=1, max_episode_frames=40)["frames"] == [40]
    for protocol in ({"sticky_actions": 0.25}, {"env": "ALE/Pong-v5"}):
        settings = played_settings(RunFolder(tmp_path), protocol)
        assert (settings["sticky_actions"], settings["max_episode_frames"]) == (0.25, 8)
    config = json.loads((tmp_path / "config.json").read_text())
    config["settings"]["sticky_actions"] = 0.1
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert played_settings(RunFolder(tmp_path), {"env": "atari:Pong"})["sticky_actions"] == 0.1
    assert jaxsaerl.load_policy(tmp_path)(np.zeros((4, 84, 84), np.uint8)) in range(6)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("pe-saerl", {"archive_size": 32}),
        ("pe-fcps-ncs", {"code_size": 2, "phase": 5, "code_bound": 1}),
    ],
)
def test_the_optimiser_climbs_a_pytree_under_scan(algorithm, settings):
    start = {"a": jnp.zeros(2), "b": jnp.zeros(())}
    optimiser = jaxsaerl.Optimiser(algorithm, start, step_size=0.2, **settings)

    def generation(state, key):
        solutions, state = optimiser.ask(key, state)
        values = -jnp.sum((solutions["a"] - 1) ** 2, axis=1) - (solutions["b"] + 1) ** 2
        return optimiser.tell(key, state, values.at[0].set(jnp.nan))

    keys = jax.random.split(jax.random.key(0), 150)
    state, _ = jax.jit(lambda: jax.lax.scan(generation, optimiser.init(keys[0]), keys))()
    np.testing.assert_allclose(
        np.hstack(list(optimiser.best(state).values())), [1, 1, -1], atol=0.15
    )


def test_the_optimiser_refuses_parts_that_need_episodes():
    with pytest.raises(InputError, match="need policies that play"):
        jaxsaerl.Optimiser("pe-saerl", jnp.zeros(3), surrogate="critic")


def test_two_files_of_one_name_stay_apart_and_an_instance_is_copied(tmp_path, caplog):
    for place in "ab":
        (tmp_path / place).mkdir()
        (tmp_path / place / "json.py").write_text(
            f"import own_parts\nenv = own_parts.Dial({place!r})"
        )
    a, b = (own.adopt({"env": f"{tmp_path / place}/json.py:env"})["env"] for place in "ab")
    assert (str(a.make().flag), str(b.make().flag)) == ("a", "b") and a.make() is not a.make()
    own.supply({"env": str(a)}, {"env": b})
    assert "and now has" in caplog.text
    with pytest.raises(InputError, match="there is no module"):
        own.adopt({"env": f"{tmp_path}/json.py:env"})


def test_families_of_one_name_get_folders_of_their_own_and_defaults_share_one(tmp_path):
    (tmp_path / "family.py").write_text(
        "import jax.numpy as jnp, jaxsaerl\n"
        "def reset(key): return jnp.zeros(1), jnp.zeros(1)\n"
        "def make(drag):\n"
        "    step = lambda x, action: (x + action / drag, x, {'x': x[0]})\n"
        "    simulator = jaxsaerl.Simulator(action_size=1, reset=reset, step=step)\n"
        "    return jaxsaerl.TaskFamily(name='x', simulator=simulator, horizon=3, goals=(0, 1),\n"
        "        reward=lambda goal, outcome, action: goal * outcome['x'])"
    )
    tables = [f"tasks = '{tmp_path}/family.py:make({drag})'" for drag in (1, 2)]
    tables += ["tasks = 'navigation'", "tasks = 'navigation'\nsettings = { meta_batch = 40 }"]
    (tmp_path / "s.toml").write_text(
        "algorithms = 'maml'\nsettings = { iterations = 1 }\n"
        + "".join(f"[[variants]]\nlabel = '{n}'\n{text}\n" for n, text in enumerate(tables))
    )
    a, b, c, d = (x["folder"] for x in jaxsaerl.study(tmp_path / "s.toml", dry_run=True)["runs"])
    assert a != b and c == d
