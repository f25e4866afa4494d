"""Users' files, frames and formulas."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from conftest import rows_of, simulate
from hypothesis import given
from hypothesis import strategies as st

import logitlab
from logitlab import InputError
from logitlab.config.schema import BuiltInSettings
from logitlab.data import sources
from logitlab.data.encoding import prepare
from logitlab.methods.entry import Entry

X, Y = simulate(120, 2)
CLEAN = pd.DataFrame(
    {
        "Age (years)": (50 + 9 * X[:, 0]).round(1),
        "dose": (2000 + 300 * X[:, 1]).round(2),
        "site": ["Köln", "Lyon", "Oslo"] * 40,
        "died": np.take(["no", "yes"], Y),
    }
)
TEXT, GERMAN = CLEAN.to_csv(index=False), CLEAN.to_csv(index=False, sep=";", decimal=",")


def estimates(data, formula="died", **settings):
    return logitlab.fit(data, formula, "mle", **settings).coefficients.estimate.to_numpy()


SAVED_AS = {
    "tabs": CLEAN.to_csv(index=False, sep="\t").encode(),
    "decimal commas in Windows-1252": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "UTF-16": TEXT.encode("utf-16"),
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "title rows": ("Trial 7, who died\n\ndied\n" + TEXT).encode(),
    "separator hint": ("sep=;\n" + GERMAN).encode(),
    "blank rows": TEXT.replace("no\n", "no\n\n,,,\n  \n").encode(),
    "stray spaces": TEXT.replace(",", " , ").encode(),
    "letter case": (TEXT[:400].upper() + TEXT[400:]).encode(),
    "trailing separators": TEXT.replace("\n", ",\n").encode(),
    "an index column": CLEAN.to_csv().encode(),
    "thousands": CLEAN.assign(dose=CLEAN.dose.map("{:,}".format)).to_csv(index=False).encode(),
}


@pytest.mark.parametrize("kind", SAVED_AS)
def test_a_file_as_people_save_it(tmp_path, kind):
    (tmp_path / "t.csv").write_bytes(SAVED_AS[kind])
    np.testing.assert_allclose(estimates(tmp_path / "t.csv"), estimates(CLEAN))


def test_other_containers(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"notes": ["none"]}).to_excel(book, sheet_name="about")
        CLEAN.to_excel(book, sheet_name="data", index=False, startrow=3, startcol=1)
    CLEAN[::-1].astype({"site": "category"}).to_parquet(tmp_path / "t.parquet")
    for source in (
        tmp_path / "t.xlsx",
        tmp_path / "t.parquet",
        pl.from_pandas(CLEAN),
        pl.from_pandas(CLEAN).cast({"site": pl.Categorical}),
        CLEAN.convert_dtypes(),
    ):
        np.testing.assert_allclose(estimates(source), estimates(CLEAN))


@given(
    st.lists(st.floats(-1e7, 1e7).map(lambda value: round(value, 2)), min_size=1, max_size=8),
    st.sampled_from([(",", "."), (";", ","), ("\t", ",")]),
)
def test_numbers_survive_any_dialect(tmp_path_factory, values, dialect):
    path, new = tmp_path_factory.mktemp("f") / "t.csv", pd.DataFrame({"x": values})
    new.to_csv(path, index=False, sep=dialect[0], decimal=dialect[1])
    model = logitlab.fit(pd.DataFrame({"x": [-1e7, 0, 0, 1e7], "y": [0, 1, 0, 1]}), "y")
    np.testing.assert_array_equal(model.predict(path), model.predict(new))


def edited(column, value, row=6):
    frame = CLEAN.astype({column: object})
    frame.loc[row, column] = value
    return frame


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (edited("dose", "high"), "row 8, column 'dose': 'high' is not a finite number"),
        (edited("dose", np.inf), "row 8, column 'dose': 'inf'"),
        (edited("died", "maybe"), "'maybe', is in row 8"),
        (CLEAN.assign(died="no"), "only one class"),
        (CLEAN.assign(died=np.take(["alive", "dead"], Y)), "data.event=dead"),
        (CLEAN.assign(seen=pd.date_range("2020-01-01", periods=120)), "'seen' .* holds dates"),
        (CLEAN.assign(remark=[f"note {i % 90}" for i in range(120)]), "'remark' .* has 90 different values"),
        (CLEAN.assign(share=["$5", "$7"] * 60), "numbers with a unit"),
        (CLEAN.assign(dose=["1,250", "2,500"] * 60)[["dose", "died"]], "decimals or thousands"),
        (CLEAN.rename(columns={"died": "dies"}), "no column 'died'. Did you mean dies"),
        (CLEAN[:0], "no rows"),
    ],
)
def test_bad_tables_name_the_cause(tmp_path, frame, message):
    frame.to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(InputError, match=message):
        logitlab.fit(tmp_path / "t.csv", "died")


def test_row_numbers_count_titles_and_blank_lines(tmp_path):
    lines = edited("dose", "high").to_csv(index=False).splitlines()
    (tmp_path / "t.csv").write_text("\n".join(["Title", "", *lines[:3], "", " ", *lines[3:]]))
    with pytest.raises(InputError, match="row 12, column 'dose'"):
        logitlab.fit(tmp_path / "t.csv", "died")
    (tmp_path / "t.csv").write_text(TEXT + "Source: the registry\n")
    with pytest.raises(InputError, match="row 122 has 1 cell"):
        logitlab.fit(tmp_path / "t.csv", "died")


def test_identifiers_are_left_out_with_a_note(cli):
    CLEAN.assign(patient_id=range(120), name=[f"p{i}" for i in range(120)]).to_csv("t.csv", index=False)
    run = cli("data.path=t.csv", "data.target=died", "eval.folds=0")
    assert (
        len(run.result["coefficients"]) == 5
        and "'patient_id' identifies the rows" in run.text
        and "'name' identifies" in run.text
    )


def test_codes_made_text_in_a_frame_are_levels():
    np.testing.assert_allclose(estimates(CLEAN.assign(site=["1", "2", "3"] * 40)), estimates(CLEAN))
    np.testing.assert_allclose(estimates(CLEAN.astype(str)), estimates(CLEAN))


def test_genotypes_keep_their_case():
    assert len(estimates(CLEAN.assign(site=["AA", "Aa", "aa"] * 40))) == 5


def test_missing_values(cli, tmp_path):
    frame = CLEAN.astype(object)
    frame.loc[:4, "dose"], frame.loc[4:5, "site"] = ["NA", "", "n/a", ".", "NULL"], "?"
    frame.to_csv("t.csv", index=False)
    run = cli("data.path=t.csv", "data.target=died", "strategy=mle")
    assert (run.result["n_rows"], run.result["missing"]) == (114, {"dose": 5, "site": 2})
    assert "dose 5 and site 2" in run.text and "dose 5 and site 2" in (tmp_path / "out/report.html").read_text()
    np.testing.assert_allclose([row["estimate"] for row in run.result["coefficients"]], estimates(CLEAN[6:]))
    assert (
        "row 2, column 'dose' is missing"
        in cli("data.path=t.csv", "data.target=died", "data.missing=error", status=2).error
    )
    filled = CLEAN.copy()
    filled.loc[:4, "dose"], filled.loc[4:5, "site"] = CLEAN.dose[5:].median(), "Köln"
    np.testing.assert_allclose(estimates("t.csv", missing="impute"), estimates(filled))


def test_binomial_totals_equal_a_row_for_each_trial(t20):
    grouped = pd.DataFrame({"x": [0, 1, 2], "cases": [2, 6, 0], "n": [10, 10, 0]})
    np.testing.assert_allclose(estimates(grouped, "cases", trials="n"), estimates(t20, "y"))
    with pytest.raises(InputError, match="row 2, column 'cases': the events cannot exceed 'n'"):
        estimates(grouped.assign(n=5), "cases", trials="n")


def test_formulas_match_statsmodels_and_survive_saving(tmp_path):
    frame = CLEAN.assign(y=Y, age=CLEAN["Age (years)"], grade=[1, 2, 3, 2] * 30)
    model = logitlab.fit(
        frame,
        "Y ~ age (years) * Site + bs(dose, df=4) + poly(age, 2) + C(grade, Treatment(2)) + {log(dose) * age}",
        "mle",
    )
    peer = smf.logit("y ~ age * site + bs(dose, df=4) + I(age ** 2) + C(grade) + I(np.log(dose) * age)", frame).fit(
        disp=0
    )
    model.save(tmp_path / "m.json")
    np.testing.assert_allclose(
        logitlab.load(tmp_path / "m.json").predict(frame[:3]), peer.predict(frame[:3]), rtol=1e-6
    )
    assert {"Age (years):site[T.Lyon]", "C(grade, Treatment(2))[T.1]"} <= set(model.coefficients.term)
    odd = model.score(frame[:3].assign(dose=[1e5, -1, 2000], grade=[1, 1, 7]))
    assert odd.probability.isna().tolist() == [False, True, True] and odd.note.str.len().all()


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("open('ran', 'w')", "may not call open"),
        ("np.load('x')", "may not call np.load"),
        ("I(dose.__class__)", "may not contain"),
        ("I([x for x in dose])", "may not contain"),
        ("bs(dose, df=10**9)", "Cannot work out"),
        ("I(dose * 9**9**9)", "the term .* is inf"),
        ("doze", "Did you mean dose"),
        ("dose - 1", "intercept"),
        ("dose +", "Cannot read the formula"),
        ("dose + died", "both sides"),
        ("log(dose - 2000)", r"row \d+: the term log"),
    ],
)
def test_bad_formulas(right, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        logitlab.fit(CLEAN, f"died ~ {right}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"formula": "1 + I(open('ran', 'w'))"}, "may not call open"),
        ({"format_version": 99}, "Upgrade logitlab"),
        ({"low": []}, "damaged"),
        ({"format": 1}, "not a logitlab model"),
    ],
)
def test_an_edited_model_is_refused(change, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logitlab.fit(CLEAN, "died ~ dose").save("m.json")
    saved = json.loads((tmp_path / "m.json").read_text())
    (saved["encoding"] if "formula" in change else saved).update(change)
    (tmp_path / "m.json").write_text(json.dumps(saved))
    with pytest.raises(InputError, match=message):
        logitlab.load("m.json")
    assert not (tmp_path / "ran").exists()


def test_a_huge_design_is_refused_before_it_is_built():
    frame = pd.DataFrame(
        {name: np.random.default_rng(j).integers(0, 99, 5000).astype(str) for j, name in enumerate("abcd")}
    )
    for strategy in ("map", "elastic_net"):
        with pytest.raises(InputError, match="past the limit"):
            logitlab.fit(frame.assign(y=np.arange(5000) % 2), "y ~ C(a):C(b):C(c):C(d)", strategy)


def test_a_long_file_is_scored_block_by_block(cli):
    model = logitlab.fit(CLEAN, "died")
    model.save("m.json")
    long = CLEAN.sample(400_000, replace=True, random_state=0).assign(who="=1+1")
    long.to_csv("long.csv", index=False)
    cli("task=predict", "model=m.json", "data.path=long.csv", "data.id=who")
    scored = pd.read_csv("out/predictions.csv")
    np.testing.assert_allclose(scored.probability, model.predict(long))
    assert (scored.row == np.arange(2, 400_002)).all() and rows_of("out/predictions.csv")[0]["who"] == "'=1+1"


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("separable", "complete"),
        ("quasi_separable", "quasi"),
        ("high_dimensional", "complete"),
        ("collinear", "none"),
        ("imbalanced", "none"),
    ],
)
def test_synthetic_sets_are_what_they_say(name, kind):
    data = sources.sampler(BuiltInSettings.named(name, {}))(np.random.default_rng(5))
    assert Entry.of("map").learn(prepare(data)[1], (0,)).diagnosis.kind == kind


def test_imbalanced_hits_its_prevalence_and_its_truth():
    data = sources.sampler(BuiltInSettings.named("imbalanced", {"n": 200_000, "p": 3, "prevalence": 0.02}))(
        np.random.default_rng(0)
    )
    model = logitlab.LogitClassifier("mle").fit(data.values, data.y)
    assert data.y.sum() == 4000
    np.testing.assert_allclose(np.append(model.intercept_, model.coef_), data.truth.coefficients[0], atol=0.07)
