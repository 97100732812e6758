"""The studies that come with the package, and the scales at which they run."""

from pathlib import Path
from typing import Literal

Scale = Literal["smoke", "laptop", "paper"]


def built_in() -> dict[str, Path]:
    folder = Path(__file__).parent.parent / "studies" / "built_in"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}
