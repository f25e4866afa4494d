"""An MLflow model that can be served where logitlab is not installed: code and JSON, with no pickle."""

import zipfile
from importlib import metadata
from pathlib import Path

import mlflow.pyfunc
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import AnyType, ColSpec, Schema

from logitlab.settings import shipped

# All that scoring imports. The sampler, the pages and the command line are not needed to serve.
REQUIREMENTS = ("filelock", "formulaic", "numba", "numpy", "pandas", "pyarrow", "pyyaml", "scipy", "threadpoolctl")
_PACKAGE = Path(__file__).parents[1]


def _write_source(path: Path) -> None:
    """As one archive, since MLflow makes a request for each file."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for source in sorted(_PACKAGE.rglob("*.py")):
            archive.write(source, Path("logitlab", source.relative_to(_PACKAGE)))
        for source in sorted(shipped("conf").rglob("*.yaml")):
            archive.write(source, Path("logitlab", "conf", source.relative_to(shipped("conf"))))


def save_model(model_json: Path, folder: Path, inputs: list[str], outputs: list[str]) -> None:
    """Inputs are of any type: MLflow's "double" refuses integers, and its "string" refuses codes and categories.
    The model checks each cell itself, and gives a note where it cannot score one."""
    signature = ModelSignature(
        Schema([ColSpec(AnyType(), name) for name in inputs]) if inputs else None,
        Schema([ColSpec("string" if name == "note" else "double", name) for name in outputs]),
    )
    source = folder.with_name("logitlab.zip")
    _write_source(source)
    mlflow.pyfunc.save_model(
        folder,
        python_model=str(Path(__file__).with_name("pyfunc.py")),
        artifacts={"model": str(model_json), "source": str(source)},
        signature=signature,
        pip_requirements=[f"{name}=={metadata.version(name)}" for name in REQUIREMENTS],
    )


def identify(folder: Path, run_id: str, model_id: str | None) -> None:
    """Note in the saved model where it came from."""
    model = Model.load(str(folder))
    model.run_id, model.model_id = run_id, model_id
    model.save(str(folder / "MLmodel"))
