"""The MLflow model: this file, a model.json and logitlab's source.

Stored runs hold a copy, so it may use only logitlab's public names.
"""

import atexit
import shutil
import sys
import tempfile
from importlib.util import find_spec
from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel


class LogitModel(PythonModel):
    def load_context(self, context: Any) -> None:
        installed = find_spec("logitlab")
        # Any folder of that name has a spec, but no origin.
        if installed is None or installed.origin is None:
            folder = tempfile.mkdtemp(prefix="logitlab-")
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
            shutil.unpack_archive(context.artifacts["source"], folder)
            sys.path.append(folder)
        import logitlab

        self.model = logitlab.load(context.artifacts["model"])

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        return self.model.score(model_input)


set_model(LogitModel())
