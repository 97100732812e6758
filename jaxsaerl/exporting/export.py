"""The public call that writes a policy for deployment."""

import os
from importlib.util import find_spec
from typing import Any

from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError
from jaxsaerl.runs.evaluation import read_trained
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.settings.own import is_own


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

    from jaxsaerl.exporting.model import model_of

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
