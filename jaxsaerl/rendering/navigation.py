"""2D navigation: the path so far, and its goal."""

import numpy as np
from PIL import Image

from jaxsaerl.rendering.canvas import BLUE, FAINT, GREEN, GREY, PAPER, SIZE, Canvas, mix
from jaxsaerl.rendering.film import Scene

RATE = 20


def path_scene(path: np.ndarray, goal: np.ndarray, reach: float) -> Scene:
    """The points `path` [T, 2], in a picture that holds all within `reach` of the origin."""

    def draw(step: int) -> Image.Image:
        canvas, unit = Canvas(2.3 * reach, size=(SIZE[1], SIZE[1])), reach / 100
        for share in np.linspace(-1, 1, 9):
            line = reach * np.array([(share, -1.2), (share, 1.2)])
            for points in (line, line[:, ::-1]):
                canvas.line(points, 0.3 * unit, mix(FAINT, PAPER, 0.4))
        canvas.line(path[[0, *range(step + 1)]], 0.5 * unit, mix(BLUE, PAPER, 0.55))
        for radius, colour in ((9, GREEN), (6.5, PAPER), (3.5, GREEN)):
            canvas.disc(goal, radius * unit, colour)
        canvas.text(goal - (0, 15 * unit), "goal", GREEN)
        canvas.disc(path[0], 2.5 * unit, GREY)
        canvas.limb(path[[step, step]], 4 * unit, BLUE)
        return canvas.picture()

    return lambda steps: map(draw, steps)
