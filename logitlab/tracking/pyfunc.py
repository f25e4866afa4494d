"""The MLflow model: this file and a model.json. Stored runs hold a copy, so it may use only logitlab's public names."""

from typing import Any

from mlflow.models import set_model
from mlflow.pyfunc import PythonModel


class LogitModel(PythonModel):
    _skip_type_hint_validation = True

    def load_context(self, context: Any) -> None:
        import logitlab

        self.model = logitlab.load(context.artifacts["model"])

    def predict(self, context: Any, model_input: Any, params: Any = None) -> Any:
        return self.model.predict(model_input)


set_model(LogitModel())
