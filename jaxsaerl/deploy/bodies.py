"""MuJoCo's models without OpenGL: it places each shape, and a pinhole camera projects them."""

import math
from functools import partial
from importlib import util
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np
from PIL import Image

from jaxsaerl.deploy.scenes import (
    BLUE,
    FAINT,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PAPER,
    SIZE,
    Canvas,
    Colour,
    Scene,
    each,
    mix,
)
from jaxsaerl.envs.compiled import quietly

_GEOM, _JOINT = mujoco.mjtGeom, mujoco.mjtJoint
_COLOURS = (ORANGE, BLUE, GREEN, GREY)
_DISTANCE = 2.4  # of the camera, in heights of its view
_NEAR, _FAR, _WIDE = 1.1, 2.2, 1.6  # how far the floor reaches, likewise
_TILES = np.outer(10.0 ** np.arange(-3, 3), (1, 2, 5)).ravel()  # round lengths, in metres
_ASPECT = SIZE[0] / SIZE[1]


class Camera(NamedTuple):
    """It looks along y and down by `tilt`, at a `target` [3] where its view is `height` high."""

    target: np.ndarray
    height: float
    tilt: float

    def project(self, points: Any) -> tuple[np.ndarray, np.ndarray]:
        """Where `points` [..., 3] appear [..., 2], and how much their nearness enlarges them."""
        x, y, z = np.moveaxis(np.asarray(points) - self.target, -1, 0)
        cosine, sine, distance = math.cos(self.tilt), math.sin(self.tilt), _DISTANCE * self.height
        zoom = distance / np.maximum(distance + y * cosine - z * sine, 0.1 * distance)
        return np.stack([x * zoom, (y * sine + z * cosine) * zoom], axis=-1), zoom


def load_model(path: Path) -> Any:
    with quietly():
        return mujoco.MjModel.from_xml_path(str(path))


def brax_model(name: str) -> Any:
    """The MuJoCo model of one of Brax's environments, which is far quicker to load than that."""
    package = util.find_spec("brax")
    assert package and package.origin
    file = name.replace("halfcheetah", "half_cheetah")
    return load_model(Path(package.origin).parent / "envs" / "assets" / f"{file}.xml")


class _Shapes:
    """A model's geoms as capsules: a sphere has no length, and any other fills its bounding box."""

    def __init__(self, model: Any) -> None:
        self._model, self._data = model, mujoco.MjData(model)
        (self._geoms,) = np.nonzero(
            ~np.isin(model.geom_type, [_GEOM.mjGEOM_PLANE, _GEOM.mjGEOM_HFIELD])
        )
        halves = model.geom_aabb[self._geoms, 3:]
        self.radii = np.sort(halves)[:, 1]
        self._along = np.eye(3)[halves.argmax(axis=1)] * (halves.max(axis=1) - self.radii)[:, None]
        # The model's own colours only say which parts are alike.
        tints = [tuple(tint) for tint in model.geom_rgba[self._geoms]]
        moves = model.geom_bodyid[self._geoms] > 0
        kinds = list(
            dict.fromkeys(tint for tint, moving in zip(tints, moves, strict=True) if moving)
        )
        self.colours: list[Colour] = [
            _COLOURS[kinds.index(tint) % len(_COLOURS)] if moving else FAINT
            for tint, moving in zip(tints, moves, strict=True)
        ]

    def place(self, q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The capsules' ends [n, 2, 3] in the pose `q`, and the centre of mass [3]."""
        data = self._data
        data.qpos[:] = np.nan_to_num(q).clip(-1e6, 1e6)
        mujoco.mj_kinematics(self._model, data)
        mujoco.mj_comPos(self._model, data)
        along = np.einsum("nij,nj->ni", data.geom_xmat[self._geoms].reshape(-1, 3, 3), self._along)
        middles = data.geom_xpos[self._geoms]
        return np.stack([middles - along, middles + along], axis=1), data.subtree_com[0].copy()

    def bounds(self, poses: Any) -> tuple[np.ndarray, np.ndarray]:
        """The corners of a box that holds the model in all of `poses`."""
        ends, radii = np.stack([self.place(q)[0] for q in poses]), self.radii[:, None, None]
        return (ends - radii).min(axis=(0, 1, 2)), (ends + radii).max(axis=(0, 1, 2))


def _roams(model: Any) -> bool:
    slides = (model.jnt_type == _JOINT.mjJNT_SLIDE) & ~model.jnt_limited.astype(bool)
    return bool((slides | (model.jnt_type == _JOINT.mjJNT_FREE)).any())


def _tilt(model: Any) -> float:
    """From the side for an upright flat body, a little above a walker, and else well above."""
    axes = abs(model.jnt_axis[model.jnt_type == _JOINT.mjJNT_HINGE])
    if (axes[:, 1] > 0.99).all():
        return math.radians(12)
    return math.radians(24 if (model.jnt_type == _JOINT.mjJNT_FREE).any() else 60)


def _framing(model: Any, shapes: _Shapes, poses: np.ndarray) -> tuple[Camera, float]:
    """A camera with room for the body, and the height of the floor."""
    roams, tilt = _roams(model), _tilt(model)
    low, high = shapes.bounds([model.qpos0] if roams else poses)
    planes = model.geom_pos[model.geom_type == _GEOM.mjGEOM_PLANE, 2]
    floor = planes[0] if len(planes) and low[2] - planes[0] < max(high - low) else low[2]
    (width, depth, _), rise = high - low, high[2] - floor
    seen = max(
        rise * math.cos(tilt), depth * math.sin(tilt), (1.15 if roams else 1) * width / _ASPECT
    )
    target = np.array([*(low + high)[:2] / 2, floor + 0.48 * rise])
    return Camera(target, (1.6 if roams else 1.4) * seen, tilt), floor


def _draw_floor(canvas: Canvas, camera: Camera, level: float) -> None:
    """Tiles that fade with distance, and the way along x in figures."""
    (x, y, _), height = camera.target, camera.height
    side = _TILES[abs(np.log(4 * _TILES / height)).argmin()]

    def tiles(start: float, stop: float) -> range:
        return range(math.floor(start / side), math.ceil(stop / side))

    columns = tiles(x - _WIDE * height, x + _WIDE * height)
    for row, column in product(tiles(y - _NEAR * height, y + _FAR * height), columns):
        if (row + column) % 2:
            corners = side * np.add([(0, 0), (1, 0), (1, 1), (0, 1)], (column, row))
            haze = np.clip(((row + 1) * side - y) / (_FAR * height), 0, 1)
            points, _ = camera.project(np.column_stack([corners, np.full(4, level)]))
            canvas.polygon(points, mix(FAINT, PAPER, haze))
    for column in columns:
        if column % 2 == 0:
            place, _ = camera.project((column * side, y - 0.3 * height, level))
            canvas.text(place, f"{column * side:g} m", mix(GREY, INK, 0.3))


def _draw(shapes: _Shapes, camera: Camera, floor: float, follow: bool, q: Any) -> Image.Image:
    ends, centre = shapes.place(q)
    if follow:
        # It rises only for a body that would leave the picture, so that a gait's bounce shows.
        level = max(camera.target[2], ends[..., 2].max() - 0.36 * camera.height)
        camera = camera._replace(target=np.array([*centre[:2], level]))
    canvas = Canvas(camera.height)
    _draw_floor(canvas, camera, floor)
    shadows, zooms = camera.project(ends * (1, 1, 0) + (0, 0, floor))
    for shadow, radius in zip(shadows, shapes.radii * zooms.mean(axis=1), strict=True):
        canvas.line(shadow, radius * max(math.sin(camera.tilt), 0.5), mix(FAINT, GREY, 0.45))
    points, zooms = camera.project(ends)
    # Far parts first. Depth along y alone keeps the order of a flat body's parts steady.
    for part in np.argsort(-ends[..., 1].mean(axis=1).round(3), kind="stable"):
        canvas.limb(points[part], shapes.radii[part] * zooms[part].mean(), shapes.colours[part])
    return canvas.picture()


def body_scene(model: Any, poses: np.ndarray) -> Scene:
    """A `mujoco.MjModel` in `poses` [T, nq]. The camera follows a body that is free to leave."""
    shapes = _Shapes(model)
    return each(partial(_draw, shapes, *_framing(model, shapes, poses), _roams(model)), poses)
