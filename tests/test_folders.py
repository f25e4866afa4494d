"""A run loses nothing of the user's, and leaves no half of an earlier one."""

import codecs
import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest
from conftest import frame_of, simulate, start, strict_json

FIT = "data.path=d.csv", "data.target=y", "eval.folds=0"
COMPARE = "task=compare", *FIT[:2], "strategies=[mle]", "eval.repeats=1"


@pytest.fixture(autouse=True)
def table(tmp_path):
    frame_of(*simulate(100, 2)).rename(columns={"x0": "β"}).to_csv(tmp_path / "d.csv", index=False)


def contents(folder="out"):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and not path.name.startswith("."))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("coefficients.csv", ["data.target=y"]),
        ("summary.csv", ["task=compare", "data.target=y"]),
        ("predictions.csv", ["task=predict", "model=out"]),
    ],
)
def test_an_input_named_through_the_home_folder_is_not_overwritten(cli, monkeypatch, tmp_path, name, words):
    cli(*FIT)
    Path("h").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "h"))
    shutil.copy("d.csv", f"h/{name}")
    assert "overwrite the input" in cli(f"data.path=~/{name}", *words, "out=h", status=2).error
    assert contents("h") == {name: Path("d.csv").read_bytes()}


def test_an_earlier_run_goes_whole_and_the_users_files_stay(cli):
    cli(*FIT, "strategy=laplace")
    Path("out/notes.txt").write_text("mine")
    cli("task=predict", "model=out", "data.path=d.csv")
    assert {"model.json", "draws.nc", "predictions.csv"} <= contents().keys()
    assert "overwrite the input" in cli("task=calibrate", "model=out", "data.path=d.csv", status=2).error
    cli(*COMPARE)
    cli(*COMPARE, "out=fresh")
    assert contents().keys() == {*contents("fresh"), "notes.txt", "predictions.csv"}


def test_a_file_that_logitlab_did_not_write_is_neither_deleted_nor_replaced(cli):
    Path("out").mkdir()
    for name in ("result.json", "draws.nc", "influence.csv"):
        Path("out", name).write_text("mine")
    assert "result.json" in cli(*FIT, "strategy=elastic_net", status=2, read=False).error
    Path("out/result.json").unlink()
    for _ in range(2):
        cli(*FIT, "strategy=elastic_net")
    assert contents()["draws.nc"] == contents()["influence.csv"] == b"mine"
    Path("out/coefficients.csv").write_text("edited by hand")
    before = contents()
    assert "coefficients.csv" in cli(*FIT, "strategy=elastic_net", status=2).error and contents() == before


@pytest.mark.parametrize("locked", ["coefficients.csv", "report.html", "result.json", "influence.csv"])
def test_a_locked_file_leaves_the_earlier_run_whole(cli, monkeypatch, locked):
    def refusing(action):
        def attempt(*paths, **options):
            if Path("out", locked) in map(Path, paths):
                raise PermissionError(13, "Permission denied", f"out/{locked}")
            return action(*paths, **options)

        return attempt

    cli(*FIT, "strategy=mle")
    before = contents()
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", refusing(os.replace))
        patch.setattr(os, "unlink", refusing(os.unlink))
        assert locked in cli(*FIT, "strategy=elastic_net", status=1).error
    assert contents() == before
    assert cli(*FIT, "strategy=elastic_net").result["strategy"] == "elastic_net"


def test_a_full_disk_leaves_the_earlier_run_whole(cli, tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    cli(*FIT, "strategy=mle")
    before = contents()
    most = len(before["report.html"]) // 2
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (most, most))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python would keep a cache file that the limit cut short
    run = start(tmp_path, *FIT, "strategy=mle", "interval=wald", "tracking=none", "out=out", preexec_fn=limit)
    assert "too large" in run.communicate()[1] and contents() == before


def test_excel_is_told_the_encoding_where_it_matters(cli):
    cli(*FIT)
    assert contents()["coefficients.csv"].startswith(codecs.BOM_UTF8 + b"term,")
    cli("data=separable", "eval.folds=0")
    assert contents()["coefficients.csv"].startswith(b"term,")


SWEEP_FILE = "defaults: [config, _self_]\nhydra: {mode: MULTIRUN, sweeper: {params: {strategy: 'mle,firth'}}}\n"


@pytest.mark.parametrize(
    "words",
    [
        ["-m", "strategy=mle,firth", "hydra.job.chdir=true"],
        ["--multi", "strategy=mle,firth", "hydra.output_subdir=.hydra"],
        ["hydra.mode=MULTIRUN", "strategy=mle,firth"],
        ["--config-dir=my", "--config-name=sweep"],
        ["--config-dir=my", "--config-name=sweep", "strategy=mle,firth", "hydra.job.chdir=true"],
    ],
)
def test_every_way_to_declare_a_sweep_keeps_each_job_and_no_password(cli, words):
    Path("my").mkdir()
    Path("my/sweep.yaml").write_text(SWEEP_FILE)
    cli(*words, *FIT, "tracking=none", "parallel=dask", "parallel.address=tcp://user:SECRET@127.0.0.1:1")
    assert sorted(strict_json(path)["strategy"] for path in Path("out").glob("*/result.json")) == ["firth", "mle"]
    assert {"jobs.csv", "report.html"} <= contents().keys()
    assert not any(b"SECRET" in path.read_bytes() for path in Path().rglob("*") if path.is_file())


def test_a_job_that_fails_keeps_the_run_that_it_would_replace(cli):
    cli("-m", "prior.sd=1,2", *FIT)
    before = contents("out/1-map-d")
    cli("-m", "prior.sd=1,-2", *FIT, status=2)
    assert contents("out/1-map-d").items() > before.items()
    cli("-m", "prior.sd=1,2", *FIT)
    assert contents("out/1-map-d") == before


def test_bad_input_leaves_the_earlier_run(cli):
    cli(*FIT)
    cli("task=predict", "model=out", "data.path=d.csv")
    before = contents()
    Path("other.csv").write_text("a,b\n1,2\n")
    cli("task=predict", "model=out", "data.path=other.csv", status=2)
    cli("data.path=other.csv", "data.target=y", status=2)
    assert contents() == before


def test_a_second_sweep_replaces_the_first_and_holds_no_password(cli):
    cli("-m", "strategy=mle,firth,map", *FIT)
    cli("-m", "prior.sd=1,2", *FIT, "tracking=mlflow", "tracking.uri=sqlite://user:SECRET@/")
    assert sorted(path.name for path in Path("out").iterdir() if path.is_dir()) == ["0-map-d", "1-map-d", "figures"]
    assert not any(b"SECRET" in path.read_bytes() for path in Path().rglob("*") if path.is_file())


def test_a_study_is_not_replaced_by_a_fit(cli):
    cli("experiment=noncollapsibility", "replicates=2", "factors.omitted=[1]", "parallel.workers=1")
    assert "holds a study" in cli(*FIT, status=2).error


def test_the_console_never_costs_a_result(tmp_path):
    words = *FIT, "tracking=none", "strategy=mle"
    closed = start(tmp_path, *words, "out=closed", stderr=subprocess.DEVNULL)
    closed.stdout.close()
    narrow = start(tmp_path, *words, "out=narrow", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert "?" in narrow.communicate()[0] and narrow.returncode == closed.wait() == 0
    assert contents(tmp_path / "closed").keys() == contents(tmp_path / "narrow").keys() >= {"model.json", "report.html"}


def test_two_runs_at_once_leave_one_of_them_whole(tmp_path):
    for run in [start(tmp_path, *FIT, "tracking=none", "out=o", f"strategy={name}") for name in ("mle", "elastic_net")]:
        run.communicate()
    strategy = strict_json(tmp_path / "o/result.json")["strategy"]
    assert strict_json(tmp_path / "o/model.json")["strategy"] == strategy
    assert (tmp_path / "o/influence.csv").exists() == (strategy == "mle")
