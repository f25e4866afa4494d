"""The SQL, the calculator and the equation each give the risks that `predict` gives, on the real engines."""

import html
import json
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import logitlab

ODD = 'it\'s "dose" </script> --'
SITES = ["Oslo", "Zürich", "O'Brien; -- </script>", 'the "north"']


def table(rows, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.normal(60, 12, rows).round(1),
            "income": rng.lognormal(10, 1, rows),
            "year": rng.integers(2000, 2020, rows),
            ODD: rng.normal(size=rows),
            "site": rng.choice(SITES, rows),
            "grade": rng.integers(1, 4, rows),
            "smoker": rng.random(rows) < 0.4,
            "sex": rng.choice(["F", "M"], rows),
            "ward": [f"w{code}" for code in rng.integers(12, size=rows)],
        }
    )
    z = (
        ((frame.age - 60) / 15) ** 2
        - 1
        + 0.5 * frame[ODD]
        + frame.smoker
        + 0.3 * frame.ward.str.len()
        - frame.grade / 3
    )
    return frame.assign(y=(rng.random(rows) < expit(z)).astype(int), kind=rng.choice(list("abc"), rows))


def with_gaps(frame, columns, seed):
    holes = np.random.default_rng(seed).random((len(columns), len(frame))) < 0.15
    return frame.assign(**{name: frame[name].convert_dtypes().mask(hole) for name, hole in zip(columns, holes)})


TRAINING = with_gaps(table(500, 0), ["age", "site", "smoker"], 0)
NEW = with_gaps(table(60, 1), ["age", "site", "smoker", "income", "ward"], 1).drop(columns=["y", "kind"])
NEW.loc[0, "site"] = "Lima"
NEW.loc[1, "ward"] = "w99"
NEW.loc[2:3, "age"] = [5, 130]
NEW.loc[4:5, "income"] = [0, -3]
NEW.loc[6:8, "site"] = [" OSLO. ", "NA", 'the   "north"']
NEW.loc[8, "age"] = 999
NEW.loc[9, ODD] = 1e6

FITS = {
    "plain": (
        f"y ~ age + `{ODD}` + site + C(grade) + smoker",
        {"missing_values": ["age:999", ".a", "grade:3"], "missing": "drop"},
    ),
    "adaptive": ("y ~ age + income + year + site + smoker", {"strategy": "adaptive", "missing": "impute"}),
    "splines": ("y ~ rcs(age, 4) + bs(income, df=5) + cr(year, df=3) + sex", {"missing": "indicator"}),
    "more splines": (f"y ~ poly(age, 3) + cc(year, df=3) + s(log(income)) + poly(`{ODD}`, 2, raw=True)", {}),
    "interactions": ("y ~ rcs(age, 3) * sex + site * smoker + year:C(grade) + poly(year, 2):bs(income, df=3)", {}),
    "arithmetic": (
        "y ~ log(income) + I(age**2 / 100) + sqrt(income) + I(year % 4) + I(year // 7) + scale(year) + I(income**0.3)"
        " + minimum(age, 70) + exp(-age / 50) + I(1 / income) + I((age > 60) & (site == 'Oslo')) + log10(age)"
        " + I(40 < age <= 55) + C(sex, Treatment('M')) + I(-(age - 3) * (year - 2000))",
        {},
    ),
    "lasso": ("y ~ poly(age, 2) + site + income + year", {"strategy": "lasso", "penalty": 10}),
    "groups": ("y ~ age + (1|ward) + site", {"missing": "impute", "offset": ODD}),
    "nested groups": ("y ~ age + (1|site/ward)", {}),
    "imputed": ("y ~ rcs(age, 3) + site + smoker + income + (1|ward)", {"missing": "multiple", "imputations": 3}),
    "posterior": ("y ~ age + site", {"strategy": "laplace"}),
    "softmax": ("kind ~ age + site", {"multiclass": "softmax"}),
    "one against the rest": ("kind ~ age + site", {"multiclass": "ovr", "strategy": "firth"}),
}


@cache
def fitted(name):
    if name == "recalibrated":
        return fitted("groups").recalibrated(0.3, 0.8)
    if name == "imputed and recalibrated":
        return fitted("imputed").recalibrated(0.3, 0.8)
    if name == "undetermined":
        return logitlab.fit(TRAINING.query("site != 'Oslo' or sex == 'F'"), "y ~ site * sex", "mle")
    formula, settings = FITS[name]
    return logitlab.fit(TRAINING, formula, **settings)


MODELS = [*FITS, "recalibrated", "imputed and recalibrated", "undetermined"]


def expected(model, rows=NEW):
    return model.frozen().score(rows).filter(like="probability").to_numpy()


def through(connection, placeholder, types):
    def run(query, rows, name='new "rows"'):
        quoted = ['"' + text.replace('"', '""') + '"' for text in (name, *rows.columns, "place")]
        kinds = [types.get(dtype.kind, "TEXT") for dtype in rows.dtypes]
        connection.execute(f"DROP TABLE IF EXISTS {quoted[0]}")
        connection.execute(f"CREATE TABLE {quoted[0]} ({', '.join(map('{} {}'.format, quoted[1:], [*kinds, 'INT']))})")
        for place, cells in enumerate(rows.astype(object).where(rows.notna(), None).to_numpy().tolist()):
            connection.execute(
                f"INSERT INTO {quoted[0]} VALUES ({', '.join([placeholder] * (len(cells) + 1))})", [*cells, place]
            )
        cursor = connection.execute(query)
        found = pd.DataFrame(cursor.fetchall(), columns=[column[0] for column in cursor.description])
        return found.filter(like="probability").to_numpy(float)

    return run


def postgresql():
    psycopg = pytest.importorskip("psycopg")
    programs = next(Path("/usr/lib/postgresql").glob("*/bin"), None)
    if programs is None:
        pytest.skip("PostgreSQL is not installed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        if user:
            shutil.chown(folder, user)

        def control(*words):
            subprocess.run([programs / "pg_ctl", "-D", "data", "-s", *words], cwd=folder, user=user, check=True)

        control("init", "-o", "-U tester -A trust -E UTF8 --no-sync")
        control("start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k '' -F")
        try:
            with psycopg.connect(
                host="127.0.0.1", port=port, user="tester", dbname="postgres", autocommit=True
            ) as link:
                yield link
        finally:
            control("stop", "-m", "immediate")


@pytest.fixture(scope="module", params=["sqlite", "duckdb", "postgresql"])
def engine(request):
    types = {"f": "DOUBLE PRECISION", "i": "INTEGER", "b": "BOOLEAN"}
    if request.param == "sqlite":
        yield through(sqlite3.connect(":memory:"), "?", types)
    elif request.param == "duckdb":
        yield through(pytest.importorskip("duckdb").connect(), "?", types)
    else:
        for connection in postgresql():
            yield through(connection, "%s", types)


@pytest.mark.parametrize("name", MODELS)
def test_the_sql_gives_the_risks_that_predict_gives(engine, name):
    query = fitted(name).sql('new "rows"')
    risks = expected(fitted(name))
    assert query.startswith("SELECT") and np.isfinite(risks).mean() > 0.2
    np.testing.assert_allclose(engine(query, NEW), risks, rtol=0, atol=1e-9)


def test_an_unseen_level_gives_null_and_a_missing_column_an_error(engine):
    query = fitted("adaptive").sql('new "rows"')
    assert np.isnan(engine(query, NEW)[:, 0]).nonzero()[0].tolist() == [0]
    with pytest.raises(Exception, match="age"):
        engine(query, NEW.drop(columns="age"))


def test_whole_levels_and_flags_may_be_stored_as_other_types(engine):
    model = logitlab.fit(TRAINING.assign(flag=(TRAINING.year > 2010).astype(int)), "y ~ C(grade) + flag")
    rows = pd.DataFrame({"grade": [1.0, 2.0, 3.0], "flag": [True, False, True]})
    for stored in (rows, rows.assign(flag=[0.0, 0.5, 1.0])):
        np.testing.assert_allclose(engine(model.sql("t"), stored, "t"), expected(model, stored), rtol=0, atol=1e-9)


def test_a_percentage_may_be_stored_with_its_sign_or_without(engine):
    signed = TRAINING.assign(rate=(TRAINING.year - 1995.5).astype(str) + "%")
    model = logitlab.fit(signed, "y ~ rate", missing="impute")
    for rates in (["3.5%", " 12 %", "", "NA", None], [3.5, 12.0]):
        rows = pd.DataFrame({"rate": rates})
        np.testing.assert_allclose(engine(model.sql("t"), rows, "t"), expected(model, rows), rtol=0, atol=1e-9)


def test_duckdb_keeps_the_order_of_many_imputed_rows():
    connection = pytest.importorskip("duckdb").connect()
    rows = with_gaps(table(5000, 2), ["age"], 2)
    connection.register("t", rows)
    risks = [row[:1] for row in connection.execute(fitted("imputed").sql("t")).fetchall()]
    np.testing.assert_allclose(risks, expected(fitted("imputed"), rows), rtol=0, atol=1e-9)


def test_a_wide_model_is_within_the_engines_limits(engine):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(30, 46))).add_prefix("x")
    model = logitlab.fit(rows.assign(y=np.arange(30) % 2), f"y ~ ({' + '.join(rows)})**2", "elastic_net", penalty=0.01)
    np.testing.assert_allclose(engine(model.sql("wide"), rows, "wide"), expected(model, rows), rtol=0, atol=1e-9)


TYPING = """<script>
const found = ROWS.map((row) => {
  for (const control of document.querySelectorAll("input, select")) {
    const cell = String(row[control.name] ?? "").toLowerCase();
    const values = [...(control.options ?? [])].map((option) => option.value);
    control.value = control.options ? (values.find((value) => value.toLowerCase() === cell) ?? "") : cell;
    control.dispatchEvent(new Event("input", { bubbles: true }));
  }
  const all = (selector, read) => [...document.querySelectorAll(selector)].map(read);
  return {
    risks: all("output", (one) => Number(one.dataset.probability)),
    shares: Object.fromEntries(all("#shares tr", (one) => [one.cells[0].textContent, Number(one.dataset.logOdds)])),
  };
});
parent.postMessage({ name: NAME, found, width: document.documentElement.scrollWidth }, "*");
</script>"""


def typeable(name):
    """The rows whose levels are among the choices. A group is known or new."""
    rows = NEW.drop([0, 6, 7, 8]).assign(ward=NEW.ward.fillna("w99"))
    rows = rows.query("grade < 3") if name == "plain" else rows  # where 3 is a code for a gap
    return rows.dropna(subset="site") if name == "nested groups" else rows


@pytest.fixture(scope="module")
def in_a_browser(tmp_path_factory):
    """Each calculator in a frame as wide as a small phone, with each row typed into its fields."""
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    folder = tmp_path_factory.mktemp("browser")
    page = "<pre id=seen></pre><script>onmessage = (e) => seen.append(JSON.stringify(e.data) + '\\n')</script>"
    for name in MODELS:
        rows = typeable(name).to_json(orient="records", double_precision=15)
        typing = TYPING.replace("ROWS", rows).replace("NAME", json.dumps(name))
        (folder / f"{name}.html").write_text(fitted(name).export("calculator.html") + typing, "utf-8")
        page += f'<iframe width="320" src="{name}.html"></iframe>'
    (folder / "all.html").write_text(page)
    quiet = "--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"
    command = ["chromium", "--headless", "--no-sandbox", *quiet, f"--user-data-dir={folder}/profile"]
    command += ["--virtual-time-budget=5000", "--dump-dom", (folder / "all.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120).stdout
    lines = html.unescape(re.search("<pre.*?>(.*)</pre>", dom, re.S)[1]).splitlines()
    return {one["name"]: one for one in map(json.loads, lines)}


@pytest.mark.parametrize("name", MODELS)
def test_the_calculator_gives_the_risks_that_predict_gives(in_a_browser, name):
    risks = expected(fitted(name), typeable(name))
    shown = [row["risks"] or [np.nan] * risks.shape[1] for row in in_a_browser[name]["found"]]
    np.testing.assert_allclose(shown, risks, rtol=0, atol=1e-9)
    assert in_a_browser[name]["width"] <= 320


@pytest.mark.parametrize("name", ["interactions", "splines", "recalibrated"])
def test_the_calculator_explains_a_risk_by_the_models_contributions(in_a_browser, name):
    shown = pd.DataFrame([row["shares"] for row in in_a_browser[name]["found"]])
    contributions = fitted(name).contributions(typeable(name)).drop(columns="baseline")
    np.testing.assert_allclose(shown[contributions.columns], contributions, rtol=0, atol=1e-8)


def by_hand(equation, row):
    """As a reader would: from each term, the line that holds."""
    terms = equation.partition("these terms:\n\n")[2].partition("\n\n")[0].splitlines()
    row = dict(row)
    for name, fill in re.findall(r"^  (\w+): .* take (.*)$", equation, re.M):
        if pd.isna(row[name]):
            row[name] = fill if name == "sex" else float(fill)
    total = 0
    for line in terms:
        condition, _, value = line.strip().rpartition(": ")
        if line.startswith("    "):
            condition = re.sub(r"(\w+) (\S+) to (\S+)", r"\2 <= \1 < \3", condition)
            condition = re.sub(r" is (\w+)", r" == '\1'", condition).replace("below", "<").replace("from", ">=")
            if not eval(condition, row):
                continue
        if value not in "{}":
            total += eval(value.replace("×", "*").replace("^", "**"), {"ln": np.log} | row)
    return expit(total)


def test_a_reader_can_work_out_a_risk_from_the_equation():
    model = logitlab.fit(TRAINING, "y ~ rcs(age, 4) + s(year) + sex * log(income)", missing="impute")
    rows = NEW[10:][["age", "year", "sex", "income"]]
    found = [by_hand(model.equation, row) for row in rows.to_dict("records")]
    np.testing.assert_allclose(found, model.predict(rows), atol=1e-6)


@pytest.mark.parametrize(
    "path",
    sorted(Path(__file__).with_name("stored").glob("*/models/*.json")),
    ids=lambda path: "/".join(path.parts[-3:]),
)
def test_a_model_of_an_earlier_release_is_exported(path):
    model = logitlab.load(path)
    scorer = model.scorer
    columns = zip(scorer.columns, scorer.typical)
    rows = pd.DataFrame({name: [levels[-1] if levels else value + 0.1] for (name, levels), value in columns})
    run = through(sqlite3.connect(":memory:"), "?", {"f": "REAL"})
    np.testing.assert_allclose(run(model.sql("t"), rows, "t"), expected(model, rows), rtol=0, atol=1e-9)


def test_the_task_writes_a_frozen_model_that_holds_no_row(cli):
    fitted("adaptive").save("model.json")
    assert "model=" in cli("task=export", status=2).error
    cli("task=export", "model=model.json", "table=patients")
    texts = {path.name: path.read_text("utf-8") for path in Path("out").glob("[!.]*")}
    assert texts.keys() == {"equation.txt", "model.sql", "calculator.html", "model.json"}
    frozen = logitlab.load("out/model.json")
    assert frozen.frozen() is frozen and texts["model.sql"] == frozen.sql("patients")
    np.testing.assert_allclose(expected(frozen), expected(fitted("adaptive")), atol=1e-12)
    assert not re.search(r"(src|href)=|https?:", texts["calculator.html"])
    for text in texts.values():
        assert sum(repr(income)[:9] in text for income in TRAINING.income) < len(TRAINING) / 4  # knots and percentiles
