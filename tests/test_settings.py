"""Every setting is honoured or refused by name, Hydra behaves as anywhere, and what is recorded repeats a run."""

import os
import pickle
import shlex
import subprocess
from pathlib import Path

import hydra
import numpy as np
import pandas as pd
import pytest
import yaml
from conftest import frame_of, simulate, start, strict_json
from msgspec.structs import replace

import logitlab
from logitlab import InputError, LogitClassifier
from logitlab.cli.arguments import restored
from logitlab.config.lookup import options
from logitlab.store.records import as_dict
from logitlab.words.shell import as_words, quoted

FRAME = frame_of(*simulate(120, 2))
CONFIG = "--config-dir=my", "--config-name=run", "eval.folds=0"


@pytest.fixture
def config(tmp_path):
    def write(text=""):
        (tmp_path / "my").mkdir(exist_ok=True)
        (tmp_path / "my" / "run.yaml").write_text(f"defaults: [config, _self_]\n{text or 'seed: 7'}\n")

    write("seed: 7\ndata: {n: 300}\nprior: {intercept_sd: 1}")
    return write


@pytest.mark.parametrize(
    ("strategy", "settings", "name"),
    [
        ("lasso", {"l1_ratio": 0.2}, "l1_ratio"),
        ("map_tuned", {"prior_sd": 0.1}, "prior.sd"),
        ("map", {"penalty": 10}, "penalty"),
        ("map", {"penalty": "l1"}, "penalty"),
        ("firth", {"prior_sd": 1}, "prior.sd"),
        ("map", {"repair": True}, "repair"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(strategy, settings, name):
    with pytest.raises(InputError, match=name):
        logitlab.fit(FRAME, "y", strategy, **settings)
    with pytest.raises(InputError, match=name):
        logitlab.compare(FRAME, "y", [strategy], **settings)
    with pytest.raises(InputError, match=name):
        LogitClassifier(strategy, **settings).fit(FRAME[["x0"]], FRAME.y)


def test_a_mistyped_keyword_gets_its_near_name():
    with pytest.raises(InputError, match="Did you mean prior_sd"):
        logitlab.fit(FRAME, "y", prior_sdd=1)
    with pytest.raises(InputError, match="Did you mean folds"):
        logitlab.compare(FRAME, "y", fold=3)


def test_a_shared_setting_reaches_the_entries_that_have_it():
    found = logitlab.compare(
        FRAME, "y", ["lasso", "elastic_net", "map", "map_tuned"], l1_ratio=0.2, prior_sd=0.3, repeats=1
    )
    settings = [result["settings"] for result in as_dict(found.content)["results"]]
    assert [one["strategy.l1_ratio"] for one in settings[:2]] == [1, 0.2]
    assert [one["prior.sd"] for one in settings[2:4]] == [0.3, "auto"]


@pytest.mark.parametrize(
    ("text", "name"),
    [("sede: 7", "Did you mean seed?"), ("priors: {sd: 0.5}", "priors"), ("data: {nn: 300}", "data.nn")],
)
def test_a_config_file_is_checked_like_the_command_line(cli, config, text, name):
    config(text)
    assert name in cli(*CONFIG, status=2).error


def test_the_recorded_command_holds_what_a_config_file_set(cli, config):
    result = cli("--config-dir", "my", "--config-name", "run", "eval.folds=0").result
    assert result["n_rows"] == 300 and result["settings"]["prior.intercept_sd"] == 1
    assert cli(*shlex.split(result["command"])[1:]).result["coefficients"] == result["coefficients"]
    assert cli(*CONFIG, "~prior.intercept_sd").result["settings"]["prior.intercept_sd"] is None


def test_a_config_file_may_name_a_table_and_a_strategy(cli, config):
    FRAME.to_csv("t.csv", index=False)
    config("data: {path: t.csv, target: y}\nstrategy: {name: firth}")
    result = cli(*CONFIG).result
    assert (result["n_rows"], result["strategy"]) == (120, "firth")


def test_interpolation_and_choice(cli, config):
    assert cli("seed=250", "data.n=${seed}", "eval.folds=0").result["n_rows"] == 250
    config("seed: 260\ndata:\n  n: ${seed}")
    assert cli(*CONFIG).result["n_rows"] == 260
    cli("-m", "strategy=choice(mle,map)", "prior.sd=1", "eval.folds=0", "out=swept")
    assert sorted(strict_json(path)["strategy"] for path in Path("swept").glob("*/result.json")) == ["map", "mle"]


def test_shell_completion(tmp_path):
    assert "complete" in start(tmp_path, "-sc", "install=bash").communicate()[0]
    query = start(tmp_path, "-sc", "query=bash", env=os.environ | {"COMP_LINE": "logitlab strat"})
    assert "strategy=" in query.communicate()[0].split()


def test_recorded_calls_repeat_the_numbers():
    names = {"logitlab": logitlab, "data": FRAME}
    model = logitlab.fit(FRAME, "y", "early_stopping", seed=7)
    pd.testing.assert_frame_equal(eval(model.command, names).coefficients, model.coefficients)
    found = logitlab.compare(FRAME, "y", ["early_stopping"], seed=7, repeats=1)
    pd.testing.assert_frame_equal(eval(found.command, names).summary, found.summary)
    pd.testing.assert_frame_equal(
        eval(as_dict(found.content)["results"][0]["command"], names).coefficients, model.coefficients
    )


def test_a_comparisons_command_with_nested_entries_runs_again(cli):
    FRAME.rename(columns={"x0": "größe (cm)"}).to_csv("t.csv", index=False)
    entries = 'strategies=[mle,{name:map,label:"a b",prior:{sd:0.5},formula:"y ~ größe (cm)"}]'
    cli("task=compare", "data.path=t.csv", "data.target=y", entries, "eval.repeats=1", "out=first")
    first = strict_json("first/comparison.json")
    cli(*shlex.split(first["command"])[1:])
    assert Path("out/summary.csv").read_text() == Path("first/summary.csv").read_text()
    for result in first["results"]:
        assert cli(*shlex.split(result["command"])[1:]).result["coefficients"] == result["coefficients"]


@pytest.mark.parametrize("strategy", options("conf/strategy"))
def test_a_model_pickles(strategy):
    model = logitlab.fit(FRAME, "y", strategy)
    copy = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(copy.predict(FRAME), model.predict(FRAME))
    pd.testing.assert_frame_equal(copy.coefficients, model.coefficients)


def test_the_other_results_pickle_and_show_themselves():
    risks = logitlab.fit(FRAME, "y").predict(FRAME)
    design = {"data": {"n": 60, "p": 2, "prevalence": 0.4}, "replicates": 3, "test_rows": 200}
    made = (
        logitlab.compare(FRAME, "y", ["mle"], repeats=1),
        logitlab.calibrate(FRAME.y, risks),
        logitlab.run_experiment(design, workers=1),
    )
    for result in made:
        copy = pickle.loads(pickle.dumps(result))
        assert repr(copy) == repr(result) and "<iframe" in copy._repr_html_()
    assert made[1].metrics["observed_expected"] == pytest.approx(1, abs=1e-3)
    with pytest.raises(InputError, match="lengths differ"):
        logitlab.calibrate(FRAME.y, risks[1:])


def test_a_sweep_runs_each_fit_once_and_records_only_what_it_used(cli):
    cli("-m", "strategy=map,firth,capped", "prior.sd=learn,0.2", "strategy.max_iter=7", "eval.folds=0", "out=swept")
    results = [strict_json(path) for path in sorted(Path("swept").glob("*/result.json"))]
    assert [result["changed"] for result in results] == [
        {"eval.folds": 0},
        {"prior.sd": 0.2, "eval.folds": 0},
        {"strategy": "firth", "eval.folds": 0},
        {"strategy": "capped", "strategy.max_iter": 7, "eval.folds": 0},
    ]
    for result in results:
        assert cli(*shlex.split(result["command"])[1:]).result["coefficients"] == result["coefficients"]


def test_a_run_is_known_by_its_settings_however_they_were_given(cli):
    FRAME.to_csv("t.csv", index=False)
    words = ["data.path=t.csv", "data.target=y", "prior.sd=1", "data.exclude=x1", "eval.folds=2"]
    typed = cli(*words).result
    assert cli(*reversed(words)).result == typed
    model = logitlab.fit(Path("t.csv"), "y", "map", folds=2, exclude=["x1"], prior_sd=1.0, seed=0)
    assert model.result["changed"] == typed["changed"]


def test_a_list_needs_no_brackets_outside_a_sweep(cli):
    assert yaml.safe_load(cli("--cfg=job", "eval.thresholds=0.1,0.2").text)["eval"]["thresholds"] == [0.1, 0.2]


def test_lists_of_columns_can_be_swept(cli):
    FRAME.to_csv("t.csv", index=False)
    cli("-m", "data.path=t.csv", "data.target=y", "data.exclude=[x0],[x1],[x0,x1]", "eval.folds=0", "out=swept")
    results = [strict_json(path) for path in sorted(Path("swept").glob("*/result.json"))]
    assert [[row["term"] for row in result["coefficients"][1:]] for result in results] == [["x1"], ["x0"], []]


@pytest.mark.parametrize("text", ["died ~ age + (1|site)", "it's", "[a,b]", "C:\\my data\\t.csv", "größe>1 & x<2"])
def test_a_recorded_value_is_quoted_alike_for_every_shell(text):
    assert quoted(text) == f'"{text}"' and shlex.split(quoted(text)) == [text]


@pytest.mark.parametrize("text", ['say "a b"', "`a b` ~ $x", "a b\\"])
def test_what_double_quotes_cannot_hold_is_quoted_for_this_system(text, monkeypatch):
    assert shlex.split(quoted(text)) == [text]
    with monkeypatch.context() as patch:
        patch.setattr(os, "name", "nt")
        on_windows = quoted(text)
    assert on_windows == subprocess.list2cmdline([text])


def test_the_sampler_is_pymc_only_for_the_fit_that_is_reported(monkeypatch):
    from logitlab.strategies.posterior import Strategy

    asked = []
    fit = Strategy.fit

    def noting(strategy, *arguments):
        asked.append(strategy.sampler)
        return fit(replace(strategy, sampler="compiled"), *arguments)

    monkeypatch.setattr(Strategy, "fit", noting)
    logitlab.fit(FRAME, "y", "posterior", folds=2, repeats=1, prior_sd=1)
    assert asked == ["pymc", "compiled", "compiled"]
    logitlab.compare(FRAME, "y", ["posterior"], folds=2, repeats=1, prior_sd=1)
    LogitClassifier("posterior", prior_sd=1).fit(FRAME[["x0"]], FRAME.y)
    assert asked.count("pymc") == 1


def test_hydra_still_needs_and_accepts_the_way_past_its_lazy_help():
    """`session.hand_to_hydra` replaces a private method of argparse, which Python has from 3.14."""
    assert hydra.__version__.startswith("1.3."), "Hydra 1.4 needs no patch of argparse: delete it"


def test_a_nested_value_is_recorded_without_quotes_unless_it_needs_them(cli):
    assert as_words({"exposure": {"age": [40, 60]}}) == 'exposure="{age:[40,60]}"'
    for terms in ({"x1": {"sd": 1e-7}}, {"true": {"sd": 1}}, {"race[T.b c]": {"sd": 1, "mean": -0.5}}):
        shown = cli("--cfg=job", *shlex.split(as_words({"prior.terms": terms})), read=False).text
        assert restored(yaml.safe_load(shown)["prior"]["terms"]) == terms
