"""`render`, from a run's folder to its file."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from films import middle, pictures, seconds, untrained
from folders import contents
from lamps import Ball, DarkLamp, FickleLamp, Lamp
from PIL import Image

import jaxsaerl
from jaxsaerl.cli.main import main
from jaxsaerl.deploy import bodies, scenes, views
from jaxsaerl.deploy.film import Clip, Film, FilmSettings, Pace, write_film
from jaxsaerl.deploy.scenes import BLUE, GREEN, ORANGE, View, each
from jaxsaerl.meta.models import AdaptedPolicy, MamlModels, Scaling
from jaxsaerl.meta.tester import Tester
from jaxsaerl.policies.network import GaussianPolicy
from jaxsaerl.runs.folder import RunFolder

META = Path(__file__).parents[1] / "saved_runs" / "1-meta"


def test_it_shows_the_episode_that_evaluate_plays_and_leaves_the_run_alone(pendulum):
    before = contents(pendulum)
    result = jaxsaerl.render(pendulum, episode=2)
    returns = jaxsaerl.evaluate(pendulum, episodes=3)["returns"]
    path = pendulum / "policy.gif"
    assert result == {"path": str(path), "pictures": 13, "returns": [pytest.approx(returns[2])]}
    assert len(set(returns)) == 3
    assert contents(pendulum) == before | {path: path.read_bytes()}
    assert seconds(path) == pytest.approx(12 * 0.05 + 1)
    # Pendulum's cost is mostly the square of its angle, which the pictures must bear out.
    offsets = np.array([middle(picture, ORANGE) for picture in pictures(path)[:-1]]) - (240, 160)
    angles = np.arctan2(offsets[:, 0], -offsets[:, 1])
    cost = np.sum(angles**2 + 0.1 * (np.gradient(np.unwrap(angles)) / 0.05) ** 2)
    assert cost == pytest.approx(-returns[2], rel=0.1)


def test_the_command_cuts_the_film_but_reports_the_whole_episode(pendulum, tmp_path, capsys):
    out = tmp_path / "new" / "a.GIF"
    options = ["--max-frames", "4", "--fps", "2", "--max-episode-frames", "6"]
    assert main(["render", str(pendulum), "--out", str(out), *options]) == 0
    whole = jaxsaerl.evaluate(pendulum, episodes=1, max_episode_frames=6)["mean"]
    assert capsys.readouterr().out == f"return  {whole:.2f}\nfilm    {out} (5 pictures)\n"
    assert len(pictures(out)) == 5 and seconds(out) == 3


def test_a_view_that_reads_the_state_leaves_the_episode_as_it_was(pendulum, tmp_path, monkeypatch):
    def scene(episode):
        return each(lambda q: scenes.pendulum([np.cos(*q), np.sin(*q), 0]), episode.observations)

    options = {"max_episode_frames": 6, "max_frames": 2}
    plain = jaxsaerl.render(pendulum, out=tmp_path / "a.gif", **options)
    monkeypatch.setitem(
        scenes.CLASSIC_VIEWS, "Pendulum-v1", View(20, scene, lambda s: s.theta[None])
    )
    read = jaxsaerl.render(pendulum, out=tmp_path / "b.gif", **options)
    assert read["returns"] == pytest.approx(plain["returns"])
    assert abs(np.subtract(pictures(read["path"]), pictures(plain["path"]), dtype=int)).mean() < 0.1


def test_atari_is_the_played_game_in_colour(tmp_path, monkeypatch):
    run = untrained(tmp_path, "atari:Freeway", 40, network="patch-cnn", sticky_actions=0.25)
    episodes, replay = [], views._pool_replay
    monkeypatch.setattr(
        views, "_pool_replay", lambda *a, **k: episodes.append(a[0]) or replay(*a, **k)
    )
    path = jaxsaerl.render(run, episode=1)["path"]
    shown = [Image.fromarray(picture[:420]) for picture in pictures(path)]
    assert seconds(path) == pytest.approx(40 / 60 + 1, abs=0.01)
    assert np.ptp(np.asarray(shown[0]), axis=2).max() > 100
    # The cars move, so each picture is most like the policy's own screen of the same step.
    grey = np.array([one.convert("L").resize((84, 84), Image.Resampling.BOX) for one in shown])
    gaps = abs(grey[:, None].astype(int) - episodes[0].observations).mean(axis=(2, 3))
    assert gaps.argmin(axis=1).tolist() == list(range(11))


@pytest.fixture(scope="module")
def lamp_run(tmp_path_factory):
    return untrained(tmp_path_factory.mktemp("lamp"), Lamp, 3)


def test_a_gymnasium_environment_draws_itself(lamp_run, capsys):
    lamp = Lamp()
    result = jaxsaerl.render(lamp_run, env=lamp, episode=1)
    levels = [int(picture[100, 100, 0]) for picture in pictures(result["path"])]
    assert result["returns"] == [sum(levels[1:])]
    assert seconds(result["path"]) == pytest.approx(3 / 5 + 1)
    assert lamp.render_mode is None and capsys.readouterr().out == ""


@pytest.mark.parametrize(("env", "reason"), [(DarkLamp, "no pygame"), (FickleLamp, "not repeat")])
def test_one_that_cannot_shows_its_observations_and_says_why(lamp_run, capsys, env, reason):
    first, *_, last = pictures(jaxsaerl.render(lamp_run, env=env)["path"])
    assert middle(last, BLUE)[1] < middle(first, BLUE)[1]  # a bar that grows
    assert reason in capsys.readouterr().err


def test_one_on_mujoco_is_drawn_without_opengl(lamp_run):
    path = jaxsaerl.render(lamp_run, env=Ball)["path"]
    columns = [middle(picture, ORANGE)[0] for picture in pictures(path)]
    assert np.diff(columns).min() > 30


def test_a_meta_run_is_shown_before_and_after_on_its_goal(tmp_path):
    options = {"goal": "-0.3,0.4", "steps": 1, "rollouts": 4, "fps": 1000}
    result = jaxsaerl.render(META, out=tmp_path / "a.gif", **options)
    assert result["goal"] == [-0.3, 0.4] and len(set(result["returns"])) == 2
    first, *_, last = pictures(result["path"])
    np.testing.assert_allclose(first[:320, :320], first[:320, 324:], atol=8)
    assert (last[:320, :320] != last[:320, 324:]).any()
    across, down = middle(first[:320, :320], GREEN) - 160
    assert across < 0 and down < 0


def meta_run(folder, tasks, **physics):
    """The saved run's settings on a body, with a random policy."""
    config = json.loads((META / "config.json").read_text())
    config["settings"] |= {"tasks": tasks, "hide_position": True, "hidden": [4], **physics}
    (folder / "config.json").write_text(json.dumps(config))
    network = GaussianPolicy(6, (4,))
    params = jax.tree.map(lambda x: x[None], network.initial(jax.random.key(0), 20))
    RunFolder(folder).write_policy(
        MamlModels(network, 20, params, [1], [[0.0, 2.0]], Scaling.none(20)).pack()
    )
    return folder


@pytest.mark.parametrize(
    "physics",
    [
        {"physics": "mujoco"},
        pytest.param({"physics": "brax", "pipeline": "generalized"}, marks=pytest.mark.slow),
    ],
    ids=["mujoco", "brax"],
)
def test_a_body_that_cannot_see_its_position_is_drawn_at_it(tmp_path, monkeypatch, physics):
    def unchanged(self, goal, how):
        return AdaptedPolicy(self.models.network, self.models.base, [0, 0], 1, 0, 0, 1, {})

    drawn, scene = [], bodies.body_scene
    monkeypatch.setattr(bodies, "body_scene", lambda *a: drawn.append(a[1]) or scene(*a))
    monkeypatch.setattr(Tester, "adapt", unchanged)
    result = jaxsaerl.render(meta_run(tmp_path, "cheetah-direction", **physics), max_frames=4)
    assert result["goal"] == 1.8 and result["pictures"] == 2
    # The same policy, start and noise give the same episode.
    assert result["returns"][0] == result["returns"][1]
    np.testing.assert_array_equal(*drawn)
    assert drawn[0].shape == (201, 9) and np.ptp(drawn[0][:, 0]) > 0.05


@pytest.mark.slow
@pytest.mark.parametrize("history", [None, 2])
def test_a_brax_pole_is_drawn_until_it_falls(history, tmp_path, monkeypatch):
    run = untrained(tmp_path, "brax:inverted_pendulum", 100, pipeline="positional", history=history)
    drawn, scene = [], bodies.body_scene
    monkeypatch.setattr(bodies, "body_scene", lambda *a: drawn.append(a[1]) or scene(*a))
    assert jaxsaerl.render(run)["returns"] == [len(drawn[0]) - 1]  # one for each step
    angles = abs(drawn[0][:, 1])  # An episode ends when the pole passes 0.2.
    assert angles[:-1].max() <= 0.2 < angles[-1]


def counting(steps, rate):
    """A film whose pictures are as bright as their step."""
    scene = each(lambda step: Image.new("RGB", (33, 9), (step % 256,) * 3), range(steps + 1))
    return Film([Clip("count", scene, np.ones(steps), steps)], Pace(rate, steps))


@pytest.mark.parametrize(("rate", "count"), [(15, 61), (30, 61), (50, 31), (125, 13)])
def test_a_gif_keeps_to_its_speed_and_ends_on_the_last_step(tmp_path, rate, count):
    assert write_film(counting(60, rate), tmp_path / "a.gif") == count
    assert seconds(tmp_path / "a.gif") == pytest.approx(60 / rate + 1, abs=0.011)
    assert pictures(tmp_path / "a.gif")[-1][0, 0, 0] == 60


def test_a_gif_keeps_large_areas_exact_and_thousands_of_other_colours_close(tmp_path):
    drawn = np.full((80, 64, 3), BLUE, np.uint8)
    drawn[:64, :, :2] = np.moveaxis(np.indices((64, 64)), 0, -1) * 2
    film = Film([Clip("", each(Image.fromarray, [drawn] * 2), np.ones(1), 1)], Pace(10, 1))
    write_film(film, tmp_path / "a.gif")
    shown = pictures(tmp_path / "a.gif")[0][:80].astype(int)
    assert (shown[64:] == BLUE).all() and np.abs(shown - drawn).mean() < 4


def test_a_film_is_bounded():
    assert FilmSettings().pace(15, 4) == (15, 30 * 15)
    assert FilmSettings(fps=120, max_frames="2k").pace(15, 4) == (30, 500)
    for steps in (999, 1000, 25_000):
        assert 500 <= len(range(0, steps, Pace(15, steps).stride(steps, 1000))) < 1000


def test_an_episode_with_no_sound_step_is_one_picture(tmp_path):
    assert write_film(counting(0, 20), tmp_path / "a.gif") == 1 == len(pictures(tmp_path / "a.gif"))


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
def test_an_mp4_holds_every_picture(tmp_path):
    assert write_film(counting(40, 20), tmp_path / "a.mp4") == 41
    command = ["ffmpeg", "-i", tmp_path / "a.mp4", "-f", "rawvideo", "-pix_fmt", "gray", "-"]
    decoded = subprocess.run(command, capture_output=True, check=True)
    levels = np.frombuffer(decoded.stdout, np.uint8).reshape(41, -1, 34)[:, 2, 8]
    np.testing.assert_allclose(levels, range(41), atol=4)
    assert b"Duration: 00:00:02.05" in decoded.stderr


def test_a_failing_ffmpeg_is_quoted_and_the_old_film_kept(tmp_path, monkeypatch):
    (tmp_path / "ffmpeg").write_text("#!/bin/sh\necho no encoder >&2; exit 1\n")
    (tmp_path / "ffmpeg").chmod(0o755)
    (tmp_path / "a.mp4").write_text("old")
    monkeypatch.setenv("PATH", str(tmp_path))
    before = contents(tmp_path)
    with pytest.raises(jaxsaerl.RunError, match="no encoder"):
        write_film(counting(40, 20), tmp_path / "a.mp4")
    assert contents(tmp_path) == before


_REFUSE = """
import sys
from jaxsaerl.cli.main import main
for line in sys.argv[1:]:
    assert main(["render", *line.split("|")]) == 2, line
assert not {"jax", "envpool", "mujoco", "gymnasium"} & sys.modules.keys()
"""


def test_wrong_input_is_refused_in_one_line_before_jax_with_nothing_written(pendulum, tmp_path):
    (tmp_path / "folder.gif").mkdir()
    wrong = {
        f"{tmp_path}": "is not a run",
        f"{pendulum}|--out|{pendulum}/policy.npz": ".gif or .mp4",
        f"{pendulum}|--out|{pendulum}/policy.npz/a.gif": "not a folder that can be written",
        f"{pendulum}|--out|folder.gif": "is a folder",
        f"{pendulum}|--out|a.mp4": "needs the ffmpeg program",
        f"{pendulum}|--episode|-1": "--episode must be",
        f"{pendulum}|--fps|0": "--fps must be",
        f"{pendulum}|--max-frames|0": "--max-frames must be",
        f"{pendulum}|--goal|1": "--goal is for runs of `jaxsaerl meta-train`",
        f"{pendulum}|--sticky-actions|0.25": "is for atari",
        f"{META}|--env|gymnax:CartPole-v1": "--env is for runs of `jaxsaerl train`",
        f"{META}|--goal|north": "--goal must be finite numbers",
        f"{META}|--method|mamal": "Did you mean 'maml'?",
    }
    before = contents(pendulum), contents(META)
    variables = {"PATH": str(tmp_path), "PYTHONPATH": str(Path(jaxsaerl.__file__).parents[1])}
    command = [sys.executable, "-c", _REFUSE, *wrong]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line, expected in zip(done.stderr.splitlines(), wrong.values(), strict=True):
        assert expected in line
    assert (contents(pendulum), contents(META)) == before and not contents(tmp_path)
