"""`saerl` without one of the rules that have no option, on the task that led to that rule.

python benchmarks/saerl_rules.py [RULE...] --out DIR [--part I/N]
python benchmarks/record.py saerl-rules DIR/*

Each rule is a study in a folder of its own. Its runs do not record the missing rule, so go on with
them by repeating this command, and not with `jaxsaerl resume`.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import PropertyMock, patch

import jaxsaerl
from jaxsaerl.algorithms.hybrid import Saerl
from jaxsaerl.evolution import allocation

# The seeds are those of the defaults' runs in saerl-peers.
STUDY = """envs = "{env}"
seeds = "23-25"
settings = {{ frames = "{frames}" }}
report = {{ floors = false }}
variants = [{{ label = "{label}", algorithms = "saerl" }}]
"""


class Rule(NamedTuple):
    label: str
    env: str
    frames: str
    removed: Any
    """A context in which `saerl` lacks it."""


RULES = {
    "plateau": Rule(
        "No plateau rule",
        "mujoco:Swimmer-v4",
        "300k",
        patch.object(allocation, "plateau_share", return_value=0),
    ),
    "start": Rule(
        "No random start",
        "mujoco:Swimmer-v4",
        "300k",
        patch.object(Saerl, "_starts_apart", PropertyMock(return_value=False), create=True),
    ),
    "wait": Rule(
        "No wait after a rise",
        "mujoco:Ant-v4",
        "100k",
        patch.object(allocation, "gap_after_a_rise", return_value=0),
    ),
}


def run(name: str, out: Path, **options: Any) -> Any:
    path = out / name / "saerl-rules.toml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(STUDY.format(**RULES[name]._asdict()))
    with RULES[name].removed:
        return jaxsaerl.study(path, out=path.parent, **options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rules", nargs="*", metavar="RULE", help=", ".join(RULES))
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--part")
    arguments = parser.parse_args()
    if wrong := set(arguments.rules) - set(RULES):
        parser.error(f"no rule is named {', '.join(sorted(wrong))}")
    for rule in arguments.rules or RULES:
        run(rule, arguments.out, part=arguments.part)
