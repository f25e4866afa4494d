"""Against a real `mlflow server` on loopback that serves artifacts, and a proxy that makes it slow or faulty."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from conftest import frame_of, simulate
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import logitlab
from logitlab.config.schema import TrackingSettings
from logitlab.tracking.client import Tracker, TrackingError, mlflow_environment
from logitlab.tracking.runs import LATER_ANSWER_SECONDS

FRAME = frame_of(*simulate(80, 1)).assign(age=np.arange(80) % 37 + 30, site=["a", "b"] * 40)
FORMULA = "y ~ x0 + log(age) + site"


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--backend-store-uri=sqlite:///store.db", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    server = subprocess.Popen(
        [sys.executable, "-m", "mlflow", "server", "--serve-artifacts", *options],
        cwd=folder,
        env=mlflow_environment() | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        deadline = time.monotonic() + 180
        while True:
            try:
                forward(port, "GET", "/api/2.0/mlflow/experiments/get?experiment_id=0")
                break
            except OSError:
                assert server.poll() is None and time.monotonic() < deadline, "the server did not start"
                time.sleep(0.25)
        yield port
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait()


@pytest.fixture
def client(port):
    mlflow.set_tracking_uri(f"http://127.0.0.1:{port}")
    yield mlflow.MlflowClient()
    mlflow.set_tracking_uri(None)


@pytest.fixture
def fit():
    return logitlab.fit(FRAME, FORMULA, "firth")


def forward(port, method, path, body=None, headers=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request(method, path, body, headers or {})
        answer = connection.getresponse()
        return answer.status, answer.read()


@contextmanager
def tracker_behind(port, experiment, answer):
    """`answer(path, ask)` gives a status and a body; `ask()` gives the real server's."""

    class Proxy(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {key: value for key, value in self.headers.items() if key == "Content-Type"}
            status, content = answer(self.path, lambda: forward(port, self.command, self.path, body, headers))
            self.send_response(status)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_PATCH = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            with closing(
                Tracker(TrackingSettings(uri=f"http://127.0.0.1:{proxy.server_port}", experiment=experiment))
            ) as tracker:
                yield tracker
        finally:
            proxy.shutdown()


def statuses(client, experiment):
    return sorted(
        run.info.status for run in client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    )


def installed_with(requirements):
    """The distributions that pip would install for these."""
    found, waiting = set(), [Requirement(line) for line in requirements]
    while waiting:
        wanted = waiting.pop()
        name = canonicalize_name(wanted.name)
        if name not in found and (wanted.marker is None or wanted.marker.evaluate({"extra": ""})):
            found.add(name)
            waiting += map(Requirement, metadata.requires(name) or ())
    return found


SERVE_ELSEWHERE = """
import json, sys
from pathlib import Path
sys.path = [entry for entry in sys.path if not Path(entry, "logitlab", "__init__.py").exists()]
sys.modules |= dict.fromkeys(json.loads(sys.argv[2]))  # None makes an import fail
import mlflow.pyfunc
from mlflow.pyfunc import scoring_server
model = mlflow.pyfunc.load_model(sys.argv[1])
schema = model.metadata.get_input_schema()
print(scoring_server.invocations(sys.argv[3], "application/json", model, schema).response)
print(sys.modules["logitlab"].__file__)
"""


def test_track_register_load_and_score(client):
    model = logitlab.fit(FRAME, FORMULA, "firth")
    run = client.get_run(logitlab.track(model, client.tracking_uri, "served"))
    assert run.info.status == "FINISHED" and run.info.artifact_uri.startswith("mlflow-artifacts:")
    assert {"result.json", "report.html", "model.json"} <= {
        file.path for file in client.list_artifacts(run.info.run_id)
    }
    assert run.inputs.dataset_inputs[0].dataset.digest == run.data.tags["data_fingerprint"]

    mlflow.register_model(f"runs:/{run.info.run_id}/model", "risk")
    served = mlflow.pyfunc.load_model("models:/risk/1")
    assert served.metadata.get_input_schema().input_names() == model.scorer.inputs
    rows = pd.DataFrame({"x0": [0.5, None, 1], "age": [40, 50, 60], "site": pd.Categorical(["a", "b", "unseen"])})
    scores = served.predict(rows)
    pd.testing.assert_frame_equal(scores, model.score(rows))
    assert list(scores) == served.metadata.get_output_schema().input_names() and "unseen" in scores.note[2]

    folder = mlflow.artifacts.download_artifacts("models:/risk/1")
    present = installed_with(Path(folder, "requirements.txt").read_text().split())
    absent = [
        module
        for module, homes in metadata.packages_distributions().items()
        if not present & {canonicalize_name(home) for home in homes} and module != "logitlab"
    ]
    assert "logitlab" not in present and "pymc" in absent
    request = json.dumps({"dataframe_records": json.loads(rows.to_json(orient="records"))})
    command = [sys.executable, "-P", "-c", SERVE_ELSEWHERE, folder, json.dumps(absent), request]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    answer, source = done.stdout.splitlines()
    assert source != logitlab.__file__
    assert json.loads(answer)["predictions"][0]["probability"] == pytest.approx(scores.probability[0])


def test_passing_faults_are_retried_and_an_old_server_gets_what_it_can_hold(client, port, fit):
    faults = ["lost answer", "busy"]

    def answer(path, ask):
        if "logged-models" in path:
            return 404, b"<html>Not Found</html>"
        if path.endswith("runs/create") and faults:
            if faults.pop() == "lost answer":
                ask()
            return 503, b"<html>Busy</html>"
        return ask()

    with tracker_behind(port, "faulty", answer) as tracker:
        run = tracker.track(fit)
        assert statuses(client, "faulty") == ["FINISHED"] and "left out" in run.notes[0]
        assert len(mlflow.pyfunc.load_model(f"runs:/{run.id}/model").predict(FRAME)) == len(FRAME)

        faults += ["busy"] * 4
        with pytest.raises(TrackingError, match="503") as failure:
            tracker.track(fit)
        assert "<html>" not in str(failure.value)
        tracker.track(fit)
        assert statuses(client, "faulty") == ["FINISHED"] * 2
        assert any(run.id in link for _, link, _ in tracker.ask("read"))


def test_an_answer_that_is_lost_after_any_write_duplicates_nothing(client, port, fit):
    lost = set()

    def answer(path, ask):
        found = ask()
        if "?" in path or "mlflow-artifacts" in path or "search" in path or path in lost:
            return found
        lost.add(path)
        return 502, b""

    with tracker_behind(port, "lossy", answer) as tracker:
        tracked = tracker.track(fit)
    run = client.get_run(tracked.id)
    (model,) = client.search_logged_models([run.info.experiment_id])
    assert statuses(client, "lossy") == ["FINISHED"] and len(run.outputs.model_outputs) == 1
    assert model.status == "READY" and model.name.startswith("firth ")


def test_figures_are_logged_though_files_cannot_be(client, port, fit):
    with (
        tracker_behind(port, "no files", lambda path, ask: (403, b"") if "artifacts" in path else ask()) as tracker,
        pytest.raises(TrackingError, match="403"),
    ):
        tracker.track(fit)
    (run,) = client.search_runs([client.get_experiment_by_name("no files").experiment_id])
    assert run.info.status == "FAILED" and run.data.params["strategy"] == "firth" and "coef/x0" in run.data.metrics


def test_a_slow_server_is_waited_for_and_a_hung_one_leaves_no_run_running(client, port, fit):
    released = threading.Event()

    def slow(path, ask):
        time.sleep(1)
        return ask()

    def hung(path, ask):
        if path.endswith("log-batch"):
            released.wait()
        return ask()

    with tracker_behind(port, "slow", slow) as patient, tracker_behind(port, "hung", hung) as stuck:
        started = time.monotonic()
        with ThreadPoolExecutor() as pool:  # together, since both are mostly waiting
            waited, abandoned = (pool.submit(tracker.track, fit) for tracker in (patient, stuck))
            waited.result()
            assert time.monotonic() - started > LATER_ANSWER_SECONDS
        released.set()
    assert "no answer" in str(abandoned.exception())
    assert (statuses(client, "slow"), statuses(client, "hung")) == (["FINISHED"], ["FAILED"])
