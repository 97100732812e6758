"""The command that films a policy. It is a thin call of the public function."""

from collections.abc import Sequence

import jaxsaerl
from jaxsaerl.cli.options import Parser
from jaxsaerl.rendering.settings import FilmSettings
from jaxsaerl.settings.environment import EnvSettings, PolicySettings
from jaxsaerl.settings.fields import names
from jaxsaerl.settings.launch import DeviceSettings
from jaxsaerl.settings.meta import AdaptSettings


def render(arguments: Sequence[str]) -> None:
    parser = Parser(
        "render",
        "Make a GIF or an MP4 of a run's policy on a test episode, with no display. A meta-trained "
        "run is shown before and after it adapts to a goal.",
        usage="%(prog)s DIR [options]",
    )
    parser.add_argument("folder", metavar="DIR", help="The run's folder.")
    parser.add_argument(
        "--out", metavar="FILE", help="A .gif, or with ffmpeg a .mp4. Default: DIR/policy.gif."
    )
    parser.add_argument(
        "--goal",
        metavar="X[,Y]",
        help="What a meta-trained run adapts to. By default one near the top of its range. On the "
        "direction families 0 means backward, and 2 forward.",
    )
    parser.add_own_parts("network", "tasks")
    groups = (FilmSettings, EnvSettings, AdaptSettings, DeviceSettings)
    parser.add_settings(groups, only={*names(*groups)} - {"devices"})
    parser.add_settings((PolicySettings,), only={"sample_actions"})
    values = parser.read(arguments)
    result = jaxsaerl.render(**values)
    scores = ["not finite" if value is None else f"{value:.2f}" for value in result["returns"]]
    if "goal" in result:
        scores = [f"{scores[0]} before adapting to the goal {result['goal']}", f"{scores[1]} after"]
    print(f"return  {', and '.join(scores)}")
    print(f"film    {result['path']} ({result['pictures']:,} pictures)")
