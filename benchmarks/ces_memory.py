"""The peak resident memory of one generation of `ces` on Atari.

Episodes last one or two steps, since what takes memory does not grow with their length.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil
from common import RESULTS, save

OPTIONS = "ces --env atari:Alien --frames 1 --max-episode-frames 8 --test-episodes 1"


def peak_bytes(command: list[str]) -> int:
    child, peak = psutil.Popen(command), 0
    while child.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, child.memory_info().rss)
        time.sleep(0.5)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return peak


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as out:
        train = [sys.executable, "-m", "jaxsaerl", "train", *OPTIONS.split(), "--out", out]
        peak = peak_bytes(train) / 1e9
    print(f"{peak:.2f} GB")
    save(RESULTS / "ces-memory.json", {"options": OPTIONS, "peak_gigabytes": peak})
