"""CPU time a frame of `sac` beside SBX's SAC, both with their defaults, on HalfCheetah-v4.

SBX brings PyTorch, so it gets an environment of its own:

    python -m venv /tmp/sbx && /tmp/sbx/bin/pip install sbx-rl "gymnasium[mujoco]"
    python benchmarks/learner_speed.py /tmp/sbx/bin/python

Both stay alive and take turns, so they meet the same drift in the machine's speed. Compilation and
the first random frames are left out, and the simulator is counted.
"""

import argparse
import json
import subprocess
from pathlib import Path

import numpy as np
from common import save, timed_steps

_WARM_STEPS = 3
# The peer writes no checkpoints, so neither does this run while it is timed.
RUN = {"env": "mujoco:HalfCheetah-v4", "frames": "100k", "checkpoint_seconds": 3600}
PEER = """
import sys, time
import sbx
model = sbx.SAC("MlpPolicy", "HalfCheetah-v4", seed=0).learn(300)
print(sbx.__version__, flush=True)
for _ in sys.stdin:
    started = time.process_time()
    model.learn(500, reset_num_timesteps=False)
    print((time.process_time() - started) / 500, flush=True)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter that has sbx-rl")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--save", type=Path)
    args = parser.parse_args()
    pipes, peer_seconds = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}, []

    def peer_turn(_: dict) -> None:
        print(file=peer.stdin, flush=True)
        peer_seconds.append(float(peer.stdout.readline()))

    with subprocess.Popen([args.python, "-c", PEER], **pipes) as peer:
        version = peer.stdout.readline().strip()
        lines = timed_steps("sac", args.turns, peer_turn, warm=_WARM_STEPS, **RUN)
    our_seconds = [line["spent"]["cpu_seconds"] / line["spent"]["frames"] for line in lines]
    turns = list(zip(our_seconds, peer_seconds, strict=True))
    ours, theirs = 1000 * np.mean(turns, axis=0)
    result = {"sbx": version, "milliseconds_a_frame": {"sac": ours, "sbx": theirs}}
    result |= {"share": ours / theirs, "shares_by_turn": [a / b for a, b in turns]}
    print(json.dumps(result, indent=2))
    save(args.save, result)


if __name__ == "__main__":
    main()
