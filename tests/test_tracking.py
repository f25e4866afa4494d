import os
import shutil
import signal
import socket
import sqlite3
import time
import urllib.request
from contextlib import closing
from pathlib import Path

import mlflow
import numpy as np
import pytest
import sqlalchemy
from conftest import frame_of, simulate, start

import logitlab
from logitlab.cli import tracked
from logitlab.tracking.client import StagedRun, TrackingError, store_uri
from logitlab.tracking.runs import TrackingSession, connect


@pytest.fixture(autouse=True)
def no_store_carries_over():
    yield
    mlflow.set_tracking_uri(None)


def client_of(folder):
    return mlflow.MlflowClient(sqlalchemy.URL.create("sqlite", database=str(folder / "mlflow.db")).render_as_string())


def runs_in(folder):
    client = client_of(folder)
    return client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])


def test_a_tracked_run_holds_results_and_a_model_but_no_rows(cli, tmp_path, monkeypatch):
    frame = frame_of(*simulate(80, 2)).assign(**{"race (self)": ["a/b", "c]", "c["] * 26 + ["z", "z"]})
    frame.loc[78:, "y"] = 1
    frame.to_csv("t.csv", index=False)
    cli("data.path=t.csv", "data.target=y", "strategy=mle", "tracking=mlflow")
    client, (run,) = client_of(tmp_path), runs_in(tmp_path)
    assert (run.info.status, run.data.params["strategy"]) == ("FINISHED", "mle")
    assert run.info.run_name.startswith("mle (no finite MLE) on t.csv")
    assert (run.inputs.dataset_inputs[0].dataset.name, run.data.tags["mlflow.source.name"]) == ("t.csv", "logitlab")
    assert {"log_loss", "calibration_slope", "coef/x0"} <= set(run.data.metrics) and max(
        run.data.metrics.values()
    ) < 1e300
    assert (
        "race (self)[T.z] = +inf" in run.data.tags["infinite"]
        and run.data.tags["data_fingerprint"]
        and run.data.tags["version.source"]
    )
    assert len(client.get_metric_history(run.info.run_id, "convergence/objective")) > 10
    stored = b"".join(path.read_bytes() for path in [tmp_path / "mlflow.db", *tmp_path.glob("mlartifacts/**/*.*")])
    assert f"{np.sort(frame.x0)[40]:.9f}"[:-1].encode() not in stored and not list(tmp_path.rglob("*.pkl"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    np.testing.assert_allclose(
        mlflow.pyfunc.load_model(f"runs:/{run.info.run_id}/model").predict(frame).probability,
        logitlab.load("out/model.json").predict(frame),
    )


def test_first_runs_at_once_then_a_move_a_report_and_a_deletion(tmp_path, monkeypatch):
    first = tmp_path / "a b%20c"
    first.mkdir()
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    words = ("data=separable", "eval.test_rows=500")
    for process in [start(first, *words, f"prior.sd={sd}") for sd in (1, 4)]:
        assert "Tracked in" in process.communicate()[0]
    runs = runs_in(first)
    assert len({run.info.run_name for run in runs}) == 2
    assert client_of(first).get_experiment(runs[0].info.experiment_id).name == "mine"
    mlflow.set_tracking_uri(client_of(first).tracking_uri)
    mlflow.register_model(f"runs:/{runs[0].info.run_id}/model", "risk")
    mlflow.set_tracking_uri(None)  # it sets a variable that commands inherit

    moved = Path(shutil.move(first, tmp_path / "moved"))
    assert "2 tracked runs" in start(moved, "task=report", "out=page").communicate()[0]
    page = (moved / "page/report.html").read_text()
    assert "map sd=4" in page and list(tmp_path.iterdir()) == [moved]
    assert all(f'href="{run.info.artifact_uri}/report.html"' in page for run in runs_in(moved))
    mlflow.set_tracking_uri(client_of(moved).tracking_uri)
    assert mlflow.pyfunc.load_model("models:/risk/1").metadata.run_id == runs[0].info.run_id

    client_of(moved).delete_experiment(runs[0].info.experiment_id)
    assert "Tracked in" in start(moved, "task=compare", "data=separable", "strategies=[mle,firth]").communicate()[0]
    parent, *children = sorted(runs_in(moved), key=lambda run: "mlflow.parentRunId" in run.data.tags)
    assert [child.data.tags["mlflow.parentRunId"] for child in children] == [parent.info.run_id] * 3


def test_a_run_is_tracked_when_another_registers_its_data_set_first(tmp_path):
    session = TrackingSession(store_uri(tmp_path), "mine")
    (tmp_path / "run").mkdir()
    session.prepare(StagedRun("late", str(tmp_path / "run"), {}, [], {}, data=("t.csv", "abc")))
    raced = []

    def get_there_first(connection, cursor, statement, parameters, *_):
        if statement.startswith("INSERT INTO datasets"):
            with closing(sqlite3.connect(tmp_path / "mlflow.db")) as other, other:
                raced.append(other.execute(statement, ("theirs", *parameters[1:])).rowcount)

    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", get_there_first)
    try:
        session.log(0)
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", get_there_first)
    (run,) = runs_in(tmp_path)
    assert (raced, run.info.status, run.inputs.dataset_inputs[0].dataset.name) == ([1], "FINISHED", "t.csv")


def test_a_store_that_is_opened_from_elsewhere_keeps_its_artifacts(tmp_path):
    uri = store_uri(tmp_path / "home")
    client = connect(uri)
    run = client.create_run(TrackingSession(uri, "mine")._create_experiment("mine")).info
    client.log_text(run.run_id, "kept", "note.txt")
    for name, place in ("link", os.symlink), ("copy", shutil.copy):
        (tmp_path / name / "mlartifacts").mkdir(parents=True)
        place(tmp_path / "home/mlflow.db", tmp_path / name / "mlflow.db")
        opened = connect(store_uri(tmp_path / name))
        assert opened.get_run(run.run_id).info.artifact_uri == run.artifact_uri
        assert [file.path for file in opened.list_artifacts(run.run_id)] == ["note.txt"]


@pytest.mark.parametrize(
    ("revision", "advice"),
    [("451aebb31d03", "mlflow db upgrade"), ("unheard-of", "newer MLflow"), (None, "not MLflow")],
)
def test_a_store_of_another_schema_is_left_as_it_is(tmp_path, revision, advice):
    with closing(sqlite3.connect(path := tmp_path / "mlflow.db")) as tables, tables:
        tables.execute("CREATE TABLE experiments (name TEXT)")
        if revision:
            tables.execute("CREATE TABLE alembic_version (version_num TEXT)")
            tables.execute("INSERT INTO alembic_version VALUES (?)", (revision,))
    before = path.read_bytes()
    with pytest.raises(TrackingError, match=advice):
        connect(store_uri(path))
    assert path.read_bytes() == before


def test_a_sweeps_page_has_every_job(cli, tmp_path):
    frame_of(*simulate(80, 2)).to_csv("d.csv", index=False)
    jobs = {
        "one": ["data.formula=y ~ x0", "eval.repeats=1"],
        "two": ["data.formula=y ~ x0 + x1", "eval.repeats=1"],
        "again": ["data.formula=y ~ x0 + x1", "eval.repeats=1"],
        **{
            f"seed{seed}": ["data.target=y", "strategy=early_stopping", "eval.folds=0", f"seed={seed}"] for seed in "12"
        },
    }
    for name, words in jobs.items():
        cli("data.path=d.csv", *words, f"out={name}")
    errors = dict.fromkeys(map(Path, jobs), "") | {Path("bad"): "No such column."}
    tracked.sweep_page(tmp_path, errors, {"command": "", "versions": {}})
    page = Path("report.html").read_text()
    assert [name for name in jobs if f'href="{name}/report.html"' in page] == ["one", "two", "seed1", "seed2"]
    assert "map formula=y ~ x0 + x1" in page and "early_stopping seed=2" in page and "No such column." in page
    assert page.count('class="group"') == 2  # the formulas are ranked together


def sets_of(*models):
    return tracked.run_sets([(model.content, "") for model in models])


def test_titles_say_all_that_differs_and_a_repeat_is_shown_once():
    frame = frame_of(*simulate(80, 2))
    (group,) = sets_of(
        logitlab.fit(frame, "y ~ x0", "map", folds=2, prior_sd=1),
        logitlab.fit(frame, "y ~ x0", "map", prior_sd=1, folds=2),
        logitlab.fit(frame, "y ~ x0 + x1", "firth", folds=2),
    )
    assert [one.title for one in group.results] == ["map formula=y ~ x0", "firth formula=y ~ x0 + x1"]


def test_other_rows_with_the_same_outcomes_are_not_ranked_together(tmp_path):
    paths = []
    for seed, site in enumerate(["north", "south"]):
        (tmp_path / site).mkdir()
        paths.append(tmp_path / site / "data.csv")
        frame_of(simulate(120, 2, seed)[0], np.arange(120) < 60).to_csv(paths[-1], index=False)
    north, south = paths
    runs = [(north, {"folds": 2}), (south, {"folds": 2}), (north, {"folds": 3}), (north, {"folds": 2, "seed": 1})]
    runs += [(north, {"test": north}), (north, {"test": south})]
    groups = sets_of(*(logitlab.fit(path, "y", "firth", **settings) for path, settings in runs))
    assert len({group.label for group in groups}) == len(runs)


@pytest.mark.parametrize("moment", ["while the store is created", "while fitting"])
def test_ctrl_c_leaves_a_sound_store_and_no_finished_run(tmp_path, moment):
    slow = ["strategy=capped", "strategy.max_iter=1000000", "data.n=50000"] if moment == "while fitting" else []
    process, deadline = start(tmp_path, *slow), time.monotonic() + 120
    while not list(tmp_path.glob("outputs/*" if slow else "mlflow.db*.partial")) and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(1.5 if slow else 0)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate()[1] and process.returncode == 130
    assert "Tracked in" in start(tmp_path, "data=separable").communicate()[0]
    assert [run.info.run_name for run in runs_in(tmp_path) if run.info.status == "FINISHED"] == ["map on separable"]
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as tables:
        assert tables.execute("PRAGMA integrity_check").fetchone() == ("ok",)


@pytest.mark.parametrize("fault", ["silent server", "damaged store"])
def test_a_failing_store_costs_no_result(tmp_path, fault):
    (tmp_path / "bad.db").write_text("not a database")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://me:secret@127.0.0.1:{silent.getsockname()[1]}" if fault == "silent server" else "bad.db"
        process = start(tmp_path, "data=separable", "out=out", f"tracking.uri={uri}")
        _, errors = process.communicate(timeout=90)
    assert process.returncode == 0 and "The results are safe in out" in errors
    assert (
        "secret" not in errors + (tmp_path / "out/result.json").read_text()
        and (tmp_path / "bad.db").read_text() == "not a database"
    )


def test_the_ui_serves_on_loopback(cli, tmp_path):
    cli("data=separable", "tracking=mlflow")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process, opener = (
        start(tmp_path, "task=ui", f"port={port}", start_new_session=True),
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
    )
    try:
        for _ in range(240):
            try:
                reply = opener.open(
                    f"http://127.0.0.1:{port}/api/2.0/mlflow/experiments/get-by-name?experiment_name=logitlab"
                ).read()
                break
            except OSError:
                time.sleep(0.5)
        assert b'"logitlab"' in reply
    finally:
        os.killpg(process.pid, signal.SIGTERM)
        said = process.communicate()[0]
    assert f"127.0.0.1:{port}/#/experiments/1/runs?workflowType=machine_learning" in said


def test_python_tracks_when_asked_and_the_report_reads_it(cli, tmp_path):
    frame = frame_of(*simulate(80, 2))
    ids = [
        logitlab.track(logitlab.fit(frame, "y", "flic")),
        logitlab.track(logitlab.compare(frame, "y", ["map", "mle"])),
    ]
    assert [client_of(tmp_path).get_run(run).info.status for run in ids] == ["FINISHED"] * 2
    assert "4 tracked runs" in cli("task=report", "tracking=mlflow").text
    assert "flic (not ranked)" in Path("out/report.html").read_text()
