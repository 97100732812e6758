"""The entry point: it chooses the command, and turns how that ended into an exit code."""

import gc
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from jaxsaerl import __version__
from jaxsaerl.base.errors import InputError, RunError, unknown

COMMANDS = {
    "train": "train a policy on one environment",
    "meta-train": "train a policy that adapts fast to a family of tasks",
    "meta-test": "adapt a meta-trained run to held-out tasks",
    "adapt": "adapt a meta-trained run to one task, and save the policy",
    "resume": "continue a run, or extend its budget",
    "evaluate": "play a run's policy on test episodes",
    "render": "make a GIF or a video of a run's policy",
    "export": "write a run's policy as an ONNX model",
    "study": "run a grid of algorithms, settings, environments and seeds",
    "report": "turn runs and studies into tables and figures",
    "list": "list the algorithms, parts, environments and studies",
}
_HELP = """usage: jaxsaerl COMMAND [options]

Reinforcement learning by search in parameter space.

commands:
{commands}

`jaxsaerl COMMAND --help` gives a command's options. For example:
  jaxsaerl train saerl --env Pendulum-v1 --frames 10k"""


def _dispatch(arguments: Sequence[str]) -> None:
    if not arguments:
        raise InputError(f"give a command: {', '.join(COMMANDS)}. See `jaxsaerl --help`.")
    name = arguments[0]
    if name in ("-h", "--help"):
        rows = (f"  {command:<12}{about}" for command, about in COMMANDS.items())
        print(_HELP.format(commands="\n".join(rows)))
    elif name == "--version":
        print(f"jaxsaerl {__version__}")
    elif name in COMMANDS:
        from jaxsaerl.cli import commands  # Only now, with the signals in hand.

        getattr(commands, "list_names" if name == "list" else name.replace("-", "_"))(arguments[1:])
    else:
        raise unknown("command", name, COMMANDS)
    sys.stdout.flush()


def main(arguments: Sequence[str]) -> int:
    """Run a command, and return its exit code."""
    try:
        _dispatch(arguments)
    except (InputError, RunError) as error:
        print(f"jaxsaerl: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        return 1
    except OSError as error:
        print(
            f"jaxsaerl: error: {error}. A run keeps its last checkpoint: fix the cause, then "
            "repeat the command or use `jaxsaerl resume`.",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except SystemExit as stop:
        return int(stop.code or 0)
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def start_sooner() -> None:
    """Settings for a whole process, which a library must leave alone. JAX is yet to be imported."""
    # Imports and traces make millions of objects that last, and each full collection visits all.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    # Only a profiler reads the Python stack of each compiled operation.
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")


def run() -> NoReturn:
    """The `jaxsaerl` program."""
    # Outside the training loop nothing is left to save, and an exception could be swallowed
    # by whichever library is being imported.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: os._exit(128 + received))
    start_sooner()
    code = main(sys.argv[1:])
    if code == 0:
        gc.freeze()  # The system frees it all at once.
        sys.exit(0)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(code)  # An orderly exit would wait for the step that was dropped.
