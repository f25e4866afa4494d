import os
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
from conftest import frame_of, simulate, start, strict_json

from logitlab.config.lookup import options

NASTY = '<script>alert(1)</script> $a_b$ [red] ${x} "q"'


@pytest.mark.parametrize("data", sorted(set(options("conf/data")) - {"file", "multiclass"}))
def test_the_main_job_on_each_data_set(cli, data):
    run = cli(f"data={data}", "eval.test_rows=2000", "eval.repeats=1")
    assert run.result["status"] == "converged" and run.result["metrics"]["auc"] > 0.6
    assert {"result.json", "coefficients.csv", "model.json", "report.html"} <= {
        path.name for path in Path("out").iterdir()
    }
    assert "Odds ratio" in run.text and "Files in out" in run.text
    assert data != "breast_cancer" or run.result["separation"]["kind"] == "complete"


@pytest.mark.parametrize("strategy", sorted(set(options("conf/strategy")) - {"base_rate"}))
def test_each_strategy_on_separable_data(cli, strategy):
    result = cli(f"strategy={strategy}", "data=separable", "eval.test_rows=2000").result
    assert result["separation"]["terms"]["x1"] == "+inf" and result["metrics"]["auc"] > 0.95
    assert (result["coefficients"][1]["estimate"] == "inf") == (strategy == "mle")
    assert ("last iterate" in Path("out/report.html").read_text()) == (strategy == "mle")
    if strategy in ("posterior", "laplace"):
        import arviz

        draws = arviz.from_netcdf("out/draws.nc").posterior["coefficient"]
        assert float(draws.sel(term="x1").mean()) == pytest.approx(result["coefficients"][1]["estimate"], rel=0.03)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("prior.sdd=1", "Did you mean prior.sd?"),
        ("+prior.sdd=1", "Did you mean prior.sd?"),
        ("+strategy.patience=3", "belongs to strategy=early_stopping"),
        ("strategy=frith", "Did you mean firth?"),
        ("strategy=mle,map", "Add -m"),
        ("prior.sd=1,2", "add -m"),
        ("prior.sd=nan", "prior.sd"),
        ("prior.sd=-1", "prior.sd"),
        ("prior.standardize=maybe", "numbers, true and false"),
        ("data.prevalence=1.5", "data.prevalence"),
        ("data.n=10", "only one class"),
        ("data.n=1e12", "past the limit"),
        ("eval.folds=1", "eval.folds"),
        ("seed=1.5", "whole number"),
        ("correction=smite", "Did you mean smote?"),
        ("data=file", "data.path"),
        ("data.path=absent.csv data.target=y", "absent.csv"),
        ("data=multiclass", "multiclass=softmax"),
        ("data=multiclass multiclass=softmax strategy=firth", "does not support"),
        ("task=compare strategy=firth", "strategies=[mle,map]"),
        ("task=compare strategies=[mle,mle]", "2 times"),
        ("task=predict", "needs model="),
        ("replicates=5", "only to an experiment"),
        ("experiment=seperation", "Did you mean separation?"),
        ("experiment=influence data.typo=1", "not a setting"),
        ("strategy=mle strategy.max_iter=3", "not a setting of strategy=mle"),
        ("task=predict model=m.json data.path=d.csv data.target=absent", "data.target applies only to"),
        ("task=compare strategies=[lasso] strategy.l1_ratio=0.2", "strategy.l1_ratio"),
        ("task=plan data.n=3", "data.n applies only to"),
        ("firth", "name=value"),
        ("task=compare strategies=[{name:map,label:日本}]", "double quotes"),
    ],
)
def test_bad_settings_get_a_short_error(cli, words, message):
    error = cli(*words.split(), status=2).error
    assert message in error and len(error) < 400
    assert not list(Path().rglob("result.json"))


def test_help_and_errors_import_nothing_heavy(tmp_path):
    for word, status in (("--help", 0), ("prior.sdd=1", 2)):
        process = start(tmp_path, word, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
        _, imports = process.communicate()
        assert process.returncode == status and not re.search("numpy|hydra|Traceback", imports)


def test_the_same_seed_gives_the_same_numbers(cli):
    first, again, other = (
        cli("strategy=early_stopping", "eval.test_rows=500", f"seed={seed}").result for seed in (1, 1, 2)
    )
    assert first == again and first["coefficients"] != other["coefficients"]


def test_users_text_stays_text(cli):
    frame = frame_of(*simulate(80, 3)).set_axis([NASTY, "=cmd()", "größe, cm", "it's dead"], axis=1)
    frame.assign(junk=1).to_csv("my (1), é=~.csv", index=False)
    words = "data.path=my (1), é=~.csv", f"data.formula=it's dead ~ `{NASTY}` + `=cmd()` + größe, cm"
    run = cli(*words)
    assert [row["term"] for row in run.result["coefficients"]][1:] == [
        NASTY,
        "=cmd()",
        "größe, cm",
    ] and NASTY in run.text
    assert pd.read_csv("out/coefficients.csv").term[2] == "'=cmd()"
    assert cli(*shlex.split(run.result["command"])[1:]).result == run.result
    pages = [Path("out/report.html").read_text()]
    cli("task=compare", "strategies=[mle,lasso]", words[0], "data.target=it's dead", 'data.exclude=[junk,"größe, cm"]')
    for page in (*pages, Path("out/report.html").read_text()):
        assert "<script" not in page and "&lt;script" in page and not re.search(r'(src|href)="[^#]', page)


def test_compare_writes_its_summary_and_a_command_that_runs(cli):
    cli(
        "task=compare",
        "data.n=600",
        "data.p=3",
        "strategies=[firth,{name:map,label:tight,prior:{sd:0.5}},capped]",
        "corrections=[none,weight,weight+repair]",
        "strategy.max_iter=50",
    )
    summary, verdict = pd.read_csv("out/summary.csv"), strict_json("out/comparison.json")["verdict"]
    assert list(summary)[:9] == [
        "strategy",
        "correction",
        "metric",
        "value",
        "lower",
        "upper",
        "n_fits",
        "n_separated",
        "n_failed",
    ]
    defined = summary.dropna(subset="value")
    assert (
        len(summary.groupby(["strategy", "correction"])) == 10
        and ((defined.lower <= defined.value) & (defined.value <= defined.upper)).all()
    )
    assert {row["standing"] for row in verdict["differences"] if row["title"].endswith("(weight)")} == {"worse"}
    fingerprint = strict_json("out/comparison.json")["data"]["fingerprint"]
    assert cli(*shlex.split(verdict["command"])[1:]).result["data"]["fingerprint"] == fingerprint


def test_softmax_and_ovr_in_one_comparison(cli):
    cli("task=compare", "data=multiclass", "multiclass=[softmax,ovr]", "strategies=[map]", "eval.repeats=1")
    summary = pd.read_csv("out/summary.csv").set_index(["strategy", "metric"]).value
    assert (
        summary["map softmax", "log_loss"] < summary["base_rate", "log_loss"]
        and 0.6 < summary["map ovr", "calibration_slope[c]"] < 1.6
    )


def test_a_sweep_survives_a_bad_job_and_ranks_only_like_with_like(cli):
    run = cli("-m", "prior.sd=0.1,2.5,-1", "data=separable,balanced", "eval.test_rows=2000", status=2)
    page = Path("out/report.html").read_text()
    assert "2 of the sweep's jobs" in run.error and len(list(Path("out").glob("*/result.json"))) == 4
    assert "There are 2 such sets" in page and "Use map sd=2.5" in page


def test_an_input_is_never_overwritten(cli, t20):
    t20.to_csv("predictions.csv", index=False)
    cli("data.path=predictions.csv", "data.target=y")
    assert "overwrite" in cli("task=predict", "model=out", "data.path=predictions.csv", "out=.", status=2).error
