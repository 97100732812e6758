"""A run's policy as a film, or as an ONNX model. Input is checked before JAX is imported."""

import os
from importlib.util import find_spec
from typing import Any

from numpy.typing import ArrayLike

from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError
from jaxsaerl.deploy.film import Film, FilmSettings, film_path, write_film
from jaxsaerl.runs.evaluation import played_settings, read_trained
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.meta_testing import for_run, parse_goal
from jaxsaerl.settings.environment import EnvSettings
from jaxsaerl.settings.fields import flag, names, refuse_unknown
from jaxsaerl.settings.meta import AdaptSettings
from jaxsaerl.settings.own import is_own
from jaxsaerl.settings.run import DeviceSettings

_TRAIN_OPTIONS = {"network", "sample_actions", *names(EnvSettings)}
_META_OPTIONS = {"goal", "tasks", *names(AdaptSettings)}


def export(
    path: str | os.PathLike[str], *, out: str | os.PathLike[str] | None = None
) -> dict[str, Any]:
    """Write a trained policy as an ONNX model, with its normalisation and scaling of actions.

    Args:
        path: A run's folder, or a policy's .npz file.
        out: A .onnx file. By default policy.onnx beside the policy.

    Returns:
        The file's `path`, and the shapes of its `inputs` and `outputs` by name.
    """
    source, saved = read_trained(path)
    target = source.with_suffix(".onnx") if out is None else RunFolder(out).path
    if target.suffix.lower() != ".onnx" or target.is_dir():
        raise InputError(f"--out must name a .onnx file, not {target}.")
    if is_own(saved.description["network"]):
        raise InputError(
            "only the built-in networks can be exported. Convert `load_policy(...).batch` with "
            "jax.export, or train a built-in one."
        )
    if not find_spec("onnx"):
        raise InputError('ONNX is not installed. In the clone, run: pip install ".[onnx]"')

    from jaxsaerl.deploy.onnx_model import model_of

    model = model_of(saved)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(target) as file:
            file.write(model.SerializeToString())
    except OSError as error:
        raise InputError(
            f"cannot write {target}: {error.strerror}. Choose another --out."
        ) from None
    inputs, outputs = (
        {x.name: [d.dim_param or d.dim_value for d in x.type.tensor_type.shape.dim] for x in values}
        for values in (model.graph.input, model.graph.output)
    )
    return {"path": str(target), "inputs": inputs, "outputs": outputs}


def render(
    folder: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    episode: int = 0,
    max_frames: int | None = None,
    fps: float | None = None,
    goal: ArrayLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Film a test episode of a run's policy, or a meta-trained run before and after it adapts.

    Args:
        folder: The run's folder. It may still be training.
        out: A .gif file, or with ffmpeg a .mp4 one. By default policy.gif in the run's folder.
        episode: Which test episode, counted from 0.
        max_frames: Show at most this many frames. By default those of the first 30 seconds.
        fps: The environment's frames in a second of the film. By default real speed.
        goal: What a meta-trained run adapts to. By default one near the top of its range.
        **options: Those of `evaluate`, or for a meta-trained run those of `adapt` and `device`.

    Returns:
        The file's `path`, the number of its `pictures`, and the `returns` of the whole episodes:
        one, or for a meta-trained run those before and after, with the `goal`.
    """
    shot, run = FilmSettings(episode=episode, max_frames=max_frames, fps=fps), RunFolder(folder)
    devices = DeviceSettings(device=options.pop("device", None))
    given = {name: value for name, value in {"goal": goal, **options}.items() if value is not None}
    meta = run.read_config()["kind"] == "meta"
    _refuse_other_kind(run, given, meta)
    path = film_path(run.path / "policy.gif" if out is None else out)
    if meta:
        film, notes = _film_adaptation(run, shot, devices, **given)
    else:
        film, notes = _film_episode(run, shot, devices, given), {}
    returns = [clip.total for clip in film.clips]
    pictures = write_film(film, path)
    return files.plain({"path": str(path), "pictures": pictures, "returns": returns, **notes})


def _refuse_other_kind(run: RunFolder, given: dict[str, Any], meta: bool) -> None:
    own, other = (_META_OPTIONS, _TRAIN_OPTIONS) if meta else (_TRAIN_OPTIONS, _META_OPTIONS)
    for name in sorted(given.keys() & other - own):
        raise InputError(
            f"{flag(name)} is for runs of `jaxsaerl {'train' if meta else 'meta-train'}`, and "
            f"{run.path} is not one. Leave it out."
        )


def _film_episode(
    run: RunFolder, shot: FilmSettings, devices: DeviceSettings, given: dict[str, Any]
) -> Film:
    settings = played_settings(run, given)

    from jaxsaerl.deploy.episodes import film_episode
    from jaxsaerl.runs.saved import opened
    from jaxsaerl.runtime import hardware

    with hardware.using(devices), opened(run, settings) as saved:
        return film_episode(saved, shot)


def _film_adaptation(
    run: RunFolder,
    shot: FilmSettings,
    devices: DeviceSettings,
    /,
    goal: ArrayLike | None = None,
    tasks: Any = None,
    **settings: Any,
) -> tuple[Film, dict[str, Any]]:
    refuse_unknown(settings, AdaptSettings)
    how = AdaptSettings.pick(for_run(run.path, settings))
    goal = None if goal is None else parse_goal(goal)

    from jaxsaerl.deploy.episodes import film_adaptation
    from jaxsaerl.runtime import hardware

    with hardware.using(devices):
        film, goal = film_adaptation(run, tasks, goal, how, shot)
    return film, {"goal": goal}
