"""What people type: numbers, choices and the names of environments."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsaerl
from jaxsaerl import InputError
from jaxsaerl.settings.catalogue import ENVIRONMENTS, parse_env
from jaxsaerl.settings.environment import EnvSettings
from jaxsaerl.settings.fields import parse_count
from jaxsaerl.settings.run import BudgetSettings
from jaxsaerl.settings.search import SearchSettings


@pytest.mark.parametrize(
    "typed",
    ["10M", "10m", "1e7", "10_000_000", "0.01B", "10,000,000", " 10000k", "10 M", 1e7, 10**7],
)
def test_ways_to_write_ten_million(typed):
    assert BudgetSettings(frames=typed).frames == 10_000_000


@given(st.integers(1, 10**18))
def test_counts_are_read_exactly(count):
    thousands = f"{count // 1000}.{count % 1000:03d}k"
    assert {parse_count(text) for text in (f"{count}", f"{count:_}", f"{count:,}", thousands)} == {
        count
    }


@pytest.mark.parametrize(
    "typed", ["", "0", "-5M", "nan", "inf", "1.5", "1,5M", "10MB", "1e999", "ten", True, None, [1]]
)
def test_what_is_no_budget(typed):
    with pytest.raises(InputError, match="--frames must be"):
        BudgetSettings(frames=typed)


@given(st.text(max_size=12) | st.text("0123456789.e+-_,kmb ", max_size=12))
def test_any_text_is_a_valid_setting_or_an_input_error(text):
    for name in ("population", "step_size"):
        try:
            assert 0 < getattr(SearchSettings(**{name: text}), name) < float("inf")
        except InputError as error:
            assert repr(text) in str(error)


@pytest.mark.parametrize(
    ("typed", "name", "sticky"),
    [
        ("atari:beam_rider", "atari:BeamRider", 0),
        ("BeamRider", "atari:BeamRider", 0),
        ("BeamRiderNoFrameskip-v4", "atari:BeamRider", 0),
        ("BeamRiderNoFrameskip-v0", "atari:BeamRider", 0.25),
        ("ALE/Pong-v5", "atari:Pong", 0.25),
        ("atari:ALE/Pong-v5", "atari:Pong", 0.25),
        ("Pong-v5", "atari:Pong", 0),
        ("CartPole-v1", "gymnax:CartPole-v1", None),
        ("Breakout-MinAtar", "gymnax:Breakout-MinAtar", None),
        ("HalfCheetah-v4", "mujoco:HalfCheetah-v4", None),
        ("Brax: Half_Cheetah", "brax:halfcheetah", None),
    ],
)
def test_names_that_people_type(typed, name, sticky):
    settings = EnvSettings(env=typed).canonical()
    assert (settings.env, settings.sticky_actions) == (name, sticky)
    assert settings.canonical() == settings


@pytest.mark.parametrize(
    ("typed", "nearest"),
    [
        ("atari:Freway", "atari:Freeway"),
        ("BeamRidrNoFrameskip-v4", "atari:BeamRider"),
        ("ALE/Pongg-v5", "atari:Pong"),
        ("CartPole-v0", "gymnax:CartPole-v1"),
        ("atari:CartPole-v1", "gymnax:CartPole-v1"),
        ("atrai:Pong", "atari"),
        ("LunarLander-v3", "gymnasium:LunarLander-v3"),
    ],
)
def test_a_wrong_name_gets_the_nearest(typed, nearest):
    with pytest.raises(InputError, match=f"Did you mean '{nearest}'"):
        parse_env(typed)


def test_every_listed_name_reads_as_itself():
    names = [f"{simulator}:{name}" for simulator, own in ENVIRONMENTS.items() for name in own]
    assert [str(parse_env(name)) for name in names] == names


@given(st.text(max_size=20))
def test_any_text_is_a_listed_environment_or_an_input_error(text):
    try:
        found = parse_env(text)
        assert found.name in ENVIRONMENTS[found.simulator]
    except InputError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"env": "ALE/Pong-v5", "sticky_actions": 0}, "means --sticky-actions 0.25"),
        ({"env": "CartPole-v1", "sticky_actions": 0.25}, "is for atari"),
        ({"env": "Pong", "pipeline": "spring"}, "is for brax"),
        ({"env": "Pong", "max_episode_frames": 3}, "at least 4"),
    ],
)
def test_settings_that_do_not_fit_the_environment(settings, cause):
    with pytest.raises(InputError, match=cause):
        EnvSettings(**settings).canonical()


@pytest.mark.parametrize(
    ("algorithm", "given", "ignored"),
    [
        ("ncs", {"candidates": 9, "epoch": 3, "learning_rate": 1}, "--candidates, --learning-rate"),
        (
            "pe-saerl",
            {"n_step": 2, "probes": 8, "refresh": 2, "threads": 1},
            "--refresh, --threads",
        ),
        ("pe-saerl", {"surrogate": "none", "embedding": "autoencoder"}, "--embedding"),
        ("pe-fcps-ncs", {"code_size": 3, "phase": 2, "neighbours": 1, "optimism": 0}, "--optimism"),
    ],
)
def test_an_option_that_nothing_reads_is_refused(algorithm, given, ignored, tmp_path):
    with pytest.raises(InputError, match=f"nothing in this run reads {ignored}\\. "):
        jaxsaerl.train(algorithm, env="CartPole-v1", frames=1, **given, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
