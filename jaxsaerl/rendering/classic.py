"""Classic control, from observations, which gymnax and Gymnasium lay out alike."""

from collections.abc import Callable

import numpy as np
from PIL import Image

from jaxsaerl.rendering.canvas import BLUE, FAINT, GREEN, GREY, INK, ORANGE, PAPER, Canvas
from jaxsaerl.rendering.film import View, each

_TRACK = 2.4  # CartPole ends beyond this


def _pin(canvas: Canvas, centre: np.ndarray, radius: float) -> None:
    canvas.disc(centre, radius, INK)
    canvas.disc(centre, 0.4 * radius, PAPER)


def cart_pole(seen: np.ndarray) -> Image.Image:
    x, _, angle, _ = seen
    canvas, hinge = Canvas(3.4, (0, 0.4)), np.array([x, 0.1])
    canvas.box(-3, -2, 3, -0.3, FAINT)
    for mark in range(-2, 3):
        canvas.line([(mark, -0.3), (mark, -0.4)], 0.008, GREY)
        canvas.text((mark, -0.55), f"{mark} m")
    for end in (-_TRACK, _TRACK):
        canvas.line([(end, -0.3), (end, 0.1)], 0.015, GREY)
    canvas.box(x - 0.36, -0.2, x + 0.36, 0.12, BLUE)
    for wheel in (-0.22, 0.22):
        _pin(canvas, np.array([x + wheel, -0.2]), 0.1)
    canvas.limb([hinge, hinge + np.array([np.sin(angle), np.cos(angle)])], 0.05, ORANGE)
    _pin(canvas, hinge, 0.06)
    return canvas.picture()


def pendulum(seen: np.ndarray) -> Image.Image:
    cosine, sine, _ = seen
    canvas, tip = Canvas(2.6), np.array([-sine, cosine])
    canvas.disc((0, 0), 1.008, FAINT)
    canvas.disc((0, 0), 0.992, PAPER)
    canvas.disc((0, 1), 0.04, GREEN)
    canvas.limb([np.zeros(2), tip], 0.07, ORANGE)
    _pin(canvas, np.zeros(2), 0.06)
    return canvas.picture()


def acrobot(seen: np.ndarray) -> Image.Image:
    angles = np.cumsum(np.arctan2(seen[[1, 3]], seen[[0, 2]]))  # from hanging straight down
    elbow, tip = np.cumsum(np.column_stack([np.sin(angles), -np.cos(angles)]), axis=0)
    canvas = Canvas(4.6)
    canvas.line([(-3.5, 1), (3.5, 1)], 0.015, GREEN)
    canvas.limb([np.zeros(2), elbow], 0.1, BLUE)
    canvas.limb([elbow, tip], 0.1, ORANGE)
    for joint in (np.zeros(2), elbow):
        _pin(canvas, joint, 0.085)
    return canvas.picture()


def _hill(x: np.ndarray | float) -> np.ndarray:
    return np.stack([x, 0.4 * np.sin(3 * x)], axis=-1)


def mountain_car(goal: float) -> Callable[[np.ndarray], Image.Image]:
    def draw(seen: np.ndarray) -> Image.Image:
        canvas, ground = Canvas(1.3, (-0.3, 0.05)), _hill(np.linspace(-1.3, 0.7, 100))
        canvas.polygon([*ground, (0.7, -1), (-1.3, -1)], FAINT)
        canvas.line(ground, 0.003, GREY)
        canvas.polygon(_hill(goal) + np.array([(0, 0.2), (0.11, 0.165), (0, 0.13)]), GREEN)
        canvas.line(_hill(goal) + np.array([(0, 0), (0, 0.2)]), 0.004, INK)
        gradient = np.arctan(1.2 * np.cos(3 * seen[0]))
        axes = np.array(
            [[np.cos(gradient), np.sin(gradient)], [-np.sin(gradient), np.cos(gradient)]]
        )
        outline = [(-9, 2), (9, 2), (9, 6), (5, 7), (3, 11), (-5, 11), (-7, 7), (-9, 7)]
        canvas.polygon(_hill(seen[0]) + 0.01 * np.array(outline) @ axes, ORANGE)
        for wheel in (-0.05, 0.05):
            _pin(canvas, _hill(seen[0]) + np.array([wheel, 0.024]) @ axes, 0.024)
        return canvas.picture()

    return draw


def _view(rate: float, draw: Callable[[np.ndarray], Image.Image]) -> View:
    return View(rate, lambda episode: each(draw, episode.observations))


# Acrobot's steps of 0.2 s are too far apart to follow, and the cars' have no length. Those three
# go at the rates at which Gymnasium shows them.
VIEWS = {
    "CartPole-v0": _view(50, cart_pole),
    "CartPole-v1": _view(50, cart_pole),
    "Pendulum-v1": _view(20, pendulum),
    "Acrobot-v1": _view(15, acrobot),
    "MountainCar-v0": _view(30, mountain_car(0.5)),
    "MountainCarContinuous-v0": _view(30, mountain_car(0.45)),
}
