"""What makes the loops fit an accelerator, checked on compiled programs and without one."""

import json
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import compiled_walk

import jaxsaerl
from jaxsaerl.policies.baselines import ConstantActor
from jaxsaerl.rollout import make_collector
from jaxsaerl.rollout.base import Request
from jaxsaerl.runs.job import prepare
from jaxsaerl.runtime import compilation, hosts, loops, memory


def test_the_compilation_cache_drops_its_oldest_programs(tmp_path, monkeypatch):
    monkeypatch.setattr(compilation, "_CACHE_BYTES", 25)
    (tmp_path / "sub").mkdir()
    os.utime(tmp_path / "sub", (0, 0))
    for name, written in {"a": 3, "b": 1, "sub/c": 4, "sub/d": 2}.items():
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (written, written))
    compilation._prune(tmp_path)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "c", "sub"]


def episodes_of_eight_seeds(limit):
    """The compiled program's text."""
    collector = make_collector(compiled_walk(max_steps=limit, spread=1.0), 0)
    request = Request(actor=ConstantActor(collector.env), members=3, transitions=True)

    def play(seed):
        return collector.for_seed(seed).episodes(request, jnp.full((3, 1), 0.5), None, 0)

    return jax.jit(jax.vmap(play)).lower(jnp.arange(8, dtype="uint32")).compile().as_text()


def long_arrays_rewritten(text, limit):
    """Selects and copies, outside the program's entry, of arrays with a value for every step."""
    inside = text.partition("\nENTRY")[0]
    return re.findall(rf"\[8,3,(?:{limit}|{limit + 1})(?:,1)?\]\S* (?:select|copy)\(", inside)


def test_with_many_seeds_a_step_does_not_rewrite_the_stored_episodes(monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("It reads the text of a CPU's program")
    assert not long_arrays_rewritten(episodes_of_eight_seeds(777), 777)
    monkeypatch.setattr(loops, "shared_max", lambda value: value)
    assert long_arrays_rewritten(episodes_of_eight_seeds(777), 777)


def test_a_shared_maximum_is_taken_over_every_mapped_axis():
    values = jnp.array([[1, 5], [2, 3]])
    assert loops.shared_max(values[0, 0]) == 1
    assert jax.vmap(jax.vmap(loops.shared_max))(values).tolist() == [[5, 5], [5, 5]]


def test_on_an_accelerator_the_predicate_is_tested_once_a_block(monkeypatch):
    def count():
        return loops.while_any(lambda n: n < 17, lambda n: n + 1, 0)

    monkeypatch.setattr(loops.hardware, "on_cpu", lambda: True)
    assert count() == 17
    monkeypatch.setattr(loops.hardware, "on_cpu", lambda: False)
    assert count() == 2 * loops.STEPS_A_TEST


def test_on_an_accelerator_ncs_compares_many_members_a_trip(monkeypatch):
    monkeypatch.setattr(loops.hardware, "on_cpu", lambda: False)
    monkeypatch.setattr(loops, "_NUMBERS_AT_ONCE", 14)
    parents = jnp.array([0.0, 4, 12, 14, 30, 34, 50])[:, None]
    traced = jax.jit(jaxsaerl.ncs.diversity).trace(parents, parents, jnp.ones(7))
    assert "length=3" in str(traced.jaxpr)
    found = traced.lower().compile()(parents, parents, jnp.ones(7))
    assert found.tolist() == [2, 2, 0.5, 0.5, 2, 2, 32]


@pytest.mark.parametrize(
    ("algorithm", "env", "most"), [("sac", "Pendulum-v1", 16), ("dqn", "CartPole-v1", 32)]
)
def test_thousands_of_environments_get_larger_batches_and_no_more_updates(algorithm, env, most):
    def updates_and_batch(envs):
        settings = {"env": env, "frames": 1, "num_envs": envs, "critic_updates": 1, "batch_size": 8}
        own = prepare(algorithm, settings | ({"actor_delay": 2} if algorithm == "sac" else {}))
        return own._updates / own._segment, own._batch_size

    assert list(map(updates_and_batch, (2, most, 4096))) == [(2, 8), (most, 8), (most, 1024)]


def test_a_generation_of_4096_episodes_has_few_updates_in_sequence():
    settings = {"env": "Pendulum-v1", "frames": "1M", "population": 4096, "max_episode_frames": 5}
    settings |= {"hidden": [], "critic_hidden": [4], "batch_size": 2, "replay_size": 1024}
    algorithm = jaxsaerl.algorithms.pe_saerl(**settings)
    state, _ = algorithm.step(algorithm.init(jax.random.key(0)))
    critic = state.inner.search.surrogate.model
    assert state.frames == 4096 * 5 and critic.experience.store.rows.acted.sum() > 800
    assert 0 < critic.critic.optimiser[0].count <= 32 * 5


@pytest.mark.parametrize(
    ("variables", "devices"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, None),
        ({"SLURM_LOCALID": "0"}, None),
        (
            {"SLURM_LOCALID": "0", "SLURM_NTASKS": "2", "SLURM_NNODES": "2"} | {"G": "0,1,2,3"},
            [0, 1, 2, 3],
        ),
        (
            {"SLURM_LOCALID": "1", "SLURM_NTASKS": "4", "SLURM_NNODES": "2"} | {"G": "4,5,6,7"},
            [2, 3],
        ),
        ({"SLURM_LOCALID": "3", "SLURM_NTASKS": "4", "G": "3"}, [0]),
        (
            {"SLURM_LOCALID": "1", "SLURM_NTASKS": "2", "SLURM_GPUS_PER_TASK": "2", "G": "2,3"},
            [0, 1],
        ),
        ({"SLURM_LOCALID": "0", "JAX_LOCAL_DEVICE_IDS": "1", "G": "0,1"}, None),
    ],
)
def test_a_slurm_task_gets_its_share_of_the_nodes_gpus(variables, devices):
    named = {"CUDA_VISIBLE_DEVICES" if name == "G" else name: x for name, x in variables.items()}
    assert hosts.slurm_devices(named) == devices


def test_a_run_from_a_large_device_resumes_on_a_small_one(tmp_path, monkeypatch, caplog):
    def chunk():
        return json.loads((tmp_path / "config.json").read_text())["settings"]["chunk"]

    settings = {"env": "Pendulum-v1", "population": 64, "hidden": [500, 500], "test_episodes": 1}
    jaxsaerl.train("ces", **settings, frames=1, max_episode_frames=2, device="cpu", out=tmp_path)
    assert chunk() == 64
    monkeypatch.setattr(memory, "device_bytes", lambda: 0.9e9)
    assert jaxsaerl.resume(tmp_path, frames=200, device="cpu")["steps"] == 2
    assert 1 <= chunk() < 64 and "does not fit here" in caplog.text
    assert np.isfinite(np.load(tmp_path / "policy.npz")["params/layer0/kernel"]).all()
