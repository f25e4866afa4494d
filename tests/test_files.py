"""Files as people have them: formats, what must not be misread, and advice that works when it is pasted."""

import bz2
import gzip
import lzma
import shlex
import subprocess
import zipfile
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st

import logitlab
from logitlab import InputError
from logitlab.config.schema import TableSettings
from logitlab.data.loading import load_table

RNG = np.random.default_rng(1)
CLEAN = pd.DataFrame(
    {"age": RNG.integers(30, 90, 60), "dose": RNG.uniform(2, 8, 60).round(1), "died": RNG.integers(0, 2, 60)}
)
TEXT, GAPS = CLEAN.to_csv(index=False), [3, 8, 20]


def read(source, formula="died", **settings):
    settings["formula" if "~" in formula else "target"] = formula
    return load_table(source, TableSettings.of(settings))


def assert_clean(data, expected=CLEAN):
    np.testing.assert_array_equal(np.column_stack([data.values, data.y]), expected)


def levels_of(data):
    return next(column.levels for column in data.columns if column.levels)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="t.csv"):
        content = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def like_r(separator):
    """R's write.table: the rows have names, and the header has no cell for them."""
    return CLEAN.rename(str).to_csv(sep=separator, index_label=False, quoting=2)


TEXTS = {
    "spaces": CLEAN.to_csv(index=False, sep=" "),
    "spaces and decimal commas": CLEAN.to_csv(index=False, sep=" ", decimal=","),
    "aligned": CLEAN.to_string(index=False),
    "aligned under a title, with an index": "Trial 7\n\n" + CLEAN.to_string().replace("\n", " \r\n"),
    "numpy's savetxt": "# " + CLEAN.to_csv(index=False, sep=" "),
    "write.table": like_r(" "),
    "write.table with tabs": like_r("\t"),
    "write.table with commas": like_r(","),
    "percentages": CLEAN.assign(dose=CLEAN.dose.map("{}%".format)).to_csv(index=False),
    "French percentages": CLEAN.assign(dose=[f"{x}\u202f%".replace(".", ",") for x in CLEAN.dose]).to_csv(sep=";"),
    **{
        f"an index that restarts, named '{name}'": CLEAN.set_axis([*range(30)] * 2).to_csv(index_label=name)
        for name in ("", "Unnamed: 0", "rownames", "row.names", "index", "...1")
    },
    "R's X": CLEAN.set_axis(range(1, 61)).to_csv(index_label="X"),
}


@pytest.mark.parametrize("kind", TEXTS)
def test_text_in_any_layout(saved, kind):
    data = read(saved(TEXTS[kind]))
    assert_clean(data)
    assert data.notes or not any(word in kind for word in ("index", "write.table", "percent"))


def test_a_gap_in_spaced_text_never_shifts_the_cells(saved):
    gappy = CLEAN.assign(age=CLEAN.age.mask(CLEAN.index.isin(GAPS)))
    assert_clean(read(saved(gappy.to_csv(index=False, sep=" "))), CLEAN.drop(GAPS))
    with pytest.raises(InputError, match=r"row 5 has 2 cells, but the header has 3.* rows 10 and 22"):
        read(saved(gappy.to_string(index=False, na_rep="")))


@pytest.mark.parametrize(("ending", "packer"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files(saved, ending, packer):
    packed = packer.compress(TEXT.encode("utf-16"))
    assert_clean(read(saved(packed, f"t.csv.{ending}")))
    assert_clean(read(saved(packer.compress(CLEAN.to_parquet()), f"t.parquet.{ending}")))
    with pytest.raises(InputError, match="damaged, cut short"):
        read(saved(packed[:100], f"cut.csv.{ending}"))


def test_an_archive_gives_its_one_table(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        for name in ("trial/t.csv", "__MACOSX/trial/._t.csv", "README.txt"):
            archive.writestr(name, TEXT if name == "trial/t.csv" else "other")
    assert_clean(read(tmp_path / "t.zip"))
    with zipfile.ZipFile(tmp_path / "t.zip", "a") as archive:
        archive.writestr("half.parquet", CLEAN[:30].to_parquet())
    with pytest.raises(InputError, match=r"Choose one with data.sheet"):
        read(tmp_path / "t.zip")
    assert_clean(read(tmp_path / "t.zip", sheet="half.parquet"), CLEAN[:30])


@pytest.mark.parametrize("ending", ["dta", "sav", "xpt", "sas7bdat", "parquet", "xlsx", "zip"])
def test_a_damaged_file_gets_a_plain_message(saved, ending):
    with pytest.raises(InputError, match=r"^Cannot read .*damaged"):
        read(saved(TEXT, f"t.{ending}"))


@pytest.mark.parametrize("ending", ["csv", "csv.gz", "zip", "xlsx", "parquet", "dta"])
def test_a_file_that_is_not_there(tmp_path, ending):
    with pytest.raises(InputError, match=r"No such file or directory. Check data.path"):
        read(tmp_path / f"t.{ending}")


def test_a_mapping_may_hold_any_pandas_array():
    assert levels_of(read({"x": pd.Categorical(list("abab"), ["b", "a"]), "died": [0, 1, 1, 0]})) == ("b", "a")


def test_a_frame_needs_rows_and_columns():
    with pytest.raises(InputError, match="has no rows"):
        read(CLEAN[:0])
    with pytest.raises(InputError, match="needs a list of values"):
        read({"age": 50, "died": 1})


def test_parquet_folders_and_indexes(tmp_path):
    for part in (0, 1):
        (tmp_path / f"t/arm={part}").mkdir(parents=True)
        CLEAN[30 * part : 30 * part + 30].to_parquet(tmp_path / f"t/arm={part}/part.parquet")
    for other in ("_SUCCESS", ".part.crc", "README.md"):
        (tmp_path / "t" / other).write_text("other")
    assert_clean(read(tmp_path / "t", exclude=["arm"]))
    for index in (pd.Index(CLEAN.age * 2), pd.date_range("2020", periods=60), pd.period_range("2020", periods=60)):
        CLEAN.set_axis(index.rename("key")).to_parquet(tmp_path / "t.parquet")
        data = read(tmp_path / "t.parquet")
        assert_clean(data)
        assert "'key' identifies the rows" in data.notes[0].text
    indexed = CLEAN.set_index("age")
    indexed.to_parquet(tmp_path / "t.parquet")
    for source in (tmp_path / "t.parquet", indexed):
        assert_clean(read(source, "died ~ age + dose"))


def test_stata_spss_and_sas_bring_their_labels_and_missing_codes(tmp_path):
    frame = CLEAN.assign(risk=[1.0, 2.0, 3.0] * 20)
    labels = {"variable_value_labels": {"risk": {1: "low", 2: "medium", 3: "high"}, "died": {0: "well", 1: "gone"}}}
    stata = frame.astype({"dose": object, "risk": int})
    stata.loc[GAPS, "dose"] = "a"
    pyreadstat.write_dta(stata, str(tmp_path / "t.dta"), missing_user_values={"dose": ["a"]}, **labels)
    spss = frame.assign(dose=frame.dose.mask(frame.index.isin(GAPS), -99))
    pyreadstat.write_sav(spss, str(tmp_path / "t.sav"), missing_ranges={"dose": [{"lo": -100, "hi": -1}]}, **labels)
    for name in ("t.dta", "t.sav"):
        data = read(tmp_path / name)
        assert (levels_of(data), data.classes) == (("low", "medium", "high"), ("well", "gone"))
        assert_clean(read(tmp_path / name, exclude="risk"), CLEAN.drop(GAPS))
        assert read(tmp_path / name, event=0).classes == read(tmp_path / name, event="well").classes == ("gone", "well")
    by_codes = logitlab.fit(frame, "died ~ C(risk) + age", "mle")
    np.testing.assert_allclose(by_codes.predict(tmp_path / "t.sav"), by_codes.predict(frame))
    pyreadstat.write_xport(CLEAN, str(tmp_path / "t.xpt"))
    np.testing.assert_allclose(read(tmp_path / "t.xpt").values, CLEAN[["age", "dose"]])


@given(st.text(st.characters(categories=["L", "Sm", "So"], min_codepoint=0x100), min_size=1, max_size=3))
def test_valid_utf8_is_always_utf8(tmp_path_factory, mark):
    path, frame = tmp_path_factory.mktemp("f") / "t.csv", CLEAN.assign(**{f"is {mark}": ["-x", mark] * 30})
    frame.to_csv(path, index=False)
    assert read(path).columns == read(frame).columns


def test_a_declared_order_sets_the_reference(tmp_path):
    order, words = ["low", "medium", "high"], ["high", "low", "medium"] * 20
    declared = CLEAN.assign(risk=pd.Categorical(words, ["unused", *order]))
    declared.to_parquet(tmp_path / "t.parquet", row_group_size=1)
    plain = pl.from_pandas(CLEAN).with_columns(risk=pl.Series(words[::-1]))
    for source in (declared, tmp_path / "t.parquet", plain.cast({"risk": pl.Enum(order)})):
        assert list(levels_of(read(source))) == order
    for source in (plain, plain.cast({"risk": pl.Categorical})):
        assert list(levels_of(read(source))) == sorted(order)


def test_cut_columns_are_fitted_and_scored_and_periods_are_dates(tmp_path):
    frame = CLEAN.assign(age=pd.cut(CLEAN.age, [0, 50, 65, 100]))
    model, peer = logitlab.fit(frame, "died", "mle"), smf.logit("died ~ age + dose", frame).fit(disp=0)
    assert model.coefficients.term.iloc[1] == "age[T.(50, 65]]"
    np.testing.assert_allclose(model.predict(frame[:1]), peer.predict(frame[:1]), rtol=1e-6)
    monthly = CLEAN.assign(month=pd.period_range("2020-01", periods=3, freq="M").repeat(20))
    monthly.to_parquet(tmp_path / "t.parquet")
    for source in (monthly, tmp_path / "t.parquet"):
        with pytest.raises(InputError, match=r"'month' .* holds dates"):
            read(source)


@pytest.mark.parametrize("formula", ["died", "died ~ dose", "died ~ .", "died ~ log(DOSE)"])
def test_a_name_given_twice_is_refused(saved, formula):
    twice = pd.concat([CLEAN, CLEAN.dose * 2], axis=1)
    for source in (twice, saved(twice)):
        with pytest.raises(InputError, match=r"2 columns named '(dose|DOSE)'"):
            read(source, formula)


def test_a_file_with_no_header(saved):
    path = saved(CLEAN.to_csv(index=False, header=False))
    for target in ("x3", "1", "0"):
        with pytest.raises(InputError, match=r"(?s)seems to have no header.*data.header=false"):
            read(path, target)
    assert_clean(read(path, "x3", header=False))
    assert_clean(read(saved(CLEAN.to_string(index=False, header=False)), "x3", header=False))
    with pytest.raises(InputError, match="seems to have no header"):
        read(saved("a,red,yes\nb,blue,no\n" * 10), "yes")
    assert len(read(saved("smoker,died\n" + "smoker,died\nnever,lived\n" * 10), event="died").y) == 20
    assert_clean(read(saved(CLEAN.set_axis([2019, 2020, "died"], axis=1))))
    assert_clean(read(saved(CLEAN.set_axis([0, 1, 2], axis=1)), "2"))


def test_a_count_with_an_open_top_is_a_category(saved):
    assert levels_of(read(saved(CLEAN.assign(children=["0", "1", "2+"] * 20)))) == ("0", "1", "2+")


@pytest.mark.parametrize("name", ["dtype", "to_arrow", "tolist", "items", "index", "columns"])
def test_a_frame_s_column_may_be_named_like_an_attribute(name):
    model = logitlab.fit(CLEAN.rename(columns={"age": name}), "died")
    np.testing.assert_allclose(model.coefficients.estimate, logitlab.fit(CLEAN, "died").coefficients.estimate)


def test_levels_that_look_like_gaps(saved):
    regions = CLEAN.assign(region=["NA", "EU", "AS"] * 20)
    assert levels_of(read(regions)) == levels_of(read(saved(regions), literal=["NA"])) == ("AS", "EU", "NA")
    assert read(regions, missing_values=["NA"]).rows_dropped == 20
    assert levels_of(read(saved(CLEAN.assign(stain=["-", "1+", "2+"] * 20)))) == ("-", "1+", "2+")
    for words in (["NA", "Europe", "Asia"], ["-", "mild", "severe"], ["-", "1", "2"]):
        data = read(saved(CLEAN.assign(x=words * 20)))
        assert data.rows_dropped == 20 and f"'{words[0]}' is read as a missing value" in data.notes[0].text


@pytest.mark.parametrize(
    ("fitted", "scored"),
    [
        (["+", "-"], ["+", "-"]),
        (["NA", "EU"], ["NA", "EU"]),
        (["FALSE", "TRUE"], ["0", "1"]),
        (["0", "1"], ["FALSE", "true"]),
        (["no", "yes"], ["False", "1.0"]),
        (["5%", "7%"], ["5", "7 %"]),
    ],
)
def test_a_rows_risk_depends_on_that_row_alone(saved, tmp_path, fitted, scored):
    logitlab.fit(saved(CLEAN.assign(x=fitted * 30)), "died ~ x + dose", "mle", literal=["NA"]).save(tmp_path / "m.json")
    model = logitlab.load(tmp_path / "m.json")
    together = model.predict(saved(pd.DataFrame({"x": fitted, "dose": 5.0})))
    alone = [model.predict(saved(f"x,dose\n{cell},5\n"))[0] for cell in scored]
    assert np.isfinite(together).all() and together[0] != together[1]
    np.testing.assert_array_equal(alone, together)


def test_a_decimal_mark_is_not_borrowed_from_other_rows(saved):
    german = CLEAN.assign(age=CLEAN.age * 100).to_csv(index=False, sep=";", decimal=",")
    model = logitlab.fit(saved(german), "died", "mle")
    expected = model.predict(pd.DataFrame({"age": [5000, 5000, 5000], "dose": [5, 2.5, 3.25]}))
    assert model.predict(saved("age;dose\n5.000;5\n")) == expected[0]
    np.testing.assert_array_equal(model.predict(saved("age;dose\n5000;5\n5000;2,5\n5000;3.25\n")), expected)
    with pytest.raises(InputError, match="row 2 has 3 cells"):
        model.predict(saved("age,dose\n5000,2,5\n"))


def test_true_and_1_are_one_level_and_percentages_are_not_mixed_with_shares(saved):
    assert len(levels_of(read(saved(CLEAN.assign(x=["TRUE", "0", "1", "FALSE", "0"] * 12))))) == 2
    with pytest.raises(InputError, match=r"'0.07' has no % sign"):
        read(saved(CLEAN.assign(x=["5%", "0.07"] * 30)))
    assert np.isnan(logitlab.fit(CLEAN, "died", "mle").predict(saved("age,dose\n50,5%\nTRUE,5\n"))).all()


@pytest.mark.parametrize("code", [999, -99, 9999, -1, -9, 999.9, 888])
def test_a_likely_code_is_noted_and_never_dropped_unasked(tmp_path, code):
    frame = CLEAN.assign(age=CLEAN.age.astype(float).mask(CLEAN.index.isin(GAPS), code))
    data = read(frame)
    assert len(data.y) == 60 and f"{code} in age (3 rows)" in data.notes[0].text
    assert_clean(read(frame.astype({"age": "float32"}), missing_values=[code]), CLEAN.drop(GAPS))
    logitlab.fit(frame, "died", "mle", missing_values={"age": code}).save(tmp_path / "m.json")
    assert np.flatnonzero(np.isnan(logitlab.load(tmp_path / "m.json").predict(frame))).tolist() == GAPS


@pytest.mark.parametrize("values", [[-1, 0, 1], [-2, -1, 0, 1], [20, 60, 99], range(10), [-99, -40, 3, 80]])
def test_ordinary_values_are_not_taken_for_codes(values):
    assert not read(CLEAN.assign(x=np.resize(values, 60))).notes


@pytest.mark.parametrize("outcome", ["cbind(s, f)", "s/n", "cbind(s, n - s)"])
def test_counts_on_the_left_of_a_formula(saved, outcome):
    frame = pd.DataFrame({"dose": [1, 2, 3], "s": [3, 5, 9], "f": [7, 6, 2], "n": [10, 11, 11]})
    ours, plain = read(saved(frame), f"{outcome} ~ dose"), read(frame, "s ~ dose", trials="n")
    assert ours.fingerprint == plain.fingerprint


def with_cells(**changes):
    frame = CLEAN.astype(object)
    for column, (rows, value) in changes.items():
        frame.loc[rows, column] = value
    return frame


def test_one_message_gives_every_problem(saved):
    frame = with_cells(age=(4, "fifty"), dose=(11, "<0.5"), died=(7, "maybe")).assign(seen="2020-01-01", w=-1)
    with pytest.raises(InputError) as caught:
        read(saved(frame.to_csv(index=False) + "Source: the registry\n"), weights="w", exclude=["nmae"])
    parts = ["7 problems", "row 6, column 'age'", "row 13, column 'dose'", "'maybe', is in row 9", "'seen'", "row 62"]
    assert all(part in str(caught.value) for part in [*parts, "a weight must be", "no column 'nmae'"])


DATES = pd.date_range("2020-01-01", periods=3).repeat(20)
NEEDS_ADVICE = {
    "an event with a sign": CLEAN.assign(died=np.take(["0-5", ">5"], CLEAN.died)),
    "an event with quotes": CLEAN.assign(died=np.take(["alive", 'it\'s $HOME, "dead"'], CLEAN.died)),
    "Stata's codes": with_cells(age=(GAPS, ".a"), dose=(5, ".b")),
    "a code that is a level elsewhere": with_cells(age=(GAPS, "unknown")).assign(x=["unknown", "known"] * 30),
    "odd names": CLEAN.assign(**{"Age (years), banded": ["1", "2", "over 2"] * 20, "it's *when* [UTC]": DATES}),
    "an infinity": with_cells(dose=(GAPS, np.inf)),
    "NA among codes": CLEAN.assign(region=["NA", "EU", "AS"] * 20),
    "everything at once": with_cells(age=(4, "n/k; ask"), died=(9, "?!")).assign(
        seen=DATES, big=["1,250", "2,500"] * 30
    ),
    "no complete row": CLEAN.assign(a=[1, None, 2, None] * 15, b=[None, 1, None, 3] * 15),
}


def pasted(line, folder):
    """The words that a shell makes of a line's advice."""
    script = f"printf '%s\\0' {line.rpartition(', add ')[2]}"
    return subprocess.run(["sh", "-c", script], capture_output=True, text=True, cwd=folder).stdout.split("\0")[:-1]


@pytest.mark.parametrize("kind", NEEDS_ADVICE)
def test_each_line_of_advice_works_when_it_is_pasted(cli, saved, tmp_path, kind):
    saved(NEEDS_ADVICE[kind].assign(spare="x"))
    words = ["data.path=t.csv", "data.target=died", "data.exclude=[spare]", "strategy=map", "eval.folds=0"]
    lines = [line for line in cli(*words, status=2).error.splitlines() if ", add " in line]
    assert lines
    for line in lines:
        advice = pasted(line, tmp_path)
        assert advice == shlex.split(line.rpartition(", add ")[2])
        run = cli(*words, *advice)
        assert run.result["n_rows"] >= 40 and "'spare'" not in run.text


def test_the_advice_of_a_note_works_too(cli, saved, tmp_path):
    saved(with_cells(age=(GAPS, 999)).assign(count=[999, 1200, 700] * 20, x=["?", "a", "b"] * 20))
    words = ["data.path=t.csv", "data.target=died", "eval.folds=0"]
    lines = [line for line in cli(*words).text.splitlines() if ", add " in line]
    advice = [word for line in lines for word in pasted(line, tmp_path)]
    assert advice == ["data.missing_values=[age:999]", "data.literal=[?]"]
    assert cli(*words, *advice).result["n_rows"] == 57


def test_a_file_that_is_not_text_gets_one_message(saved, caplog):
    with pytest.raises(InputError, match="is not text"):
        read(saved(bytes(range(256)) * 5))
    assert not caplog.records


def test_a_ragged_row_is_never_skipped_in_scoring_or_calibration(saved):
    model, path = logitlab.fit(saved(TEXT), "died", "mle"), saved(TEXT + "1\n", "new.csv")
    for use in (model.predict, model.score, model.log_odds, lambda path: logitlab.calibrate(path, model=model)):
        with pytest.raises(InputError, match="has 1 cell, but the header has"):
            use(path)


def test_a_duration_is_not_read_as_a_count_of_microseconds(saved):
    frame = pd.read_csv(saved(TEXT))
    spans = frame.assign(dose=pd.to_timedelta(frame.dose, unit="D"))
    scores = logitlab.fit(frame, "died ~ dose", "mle").score(spans)
    assert scores.probability.isna().all() and scores.note.str.contains("not a finite number").all()
    with pytest.raises(InputError, match="is not a finite number"):
        logitlab.fit(spans, "died ~ age", "mle", offset="dose")


def test_a_model_of_percentages_refuses_a_workbook_of_shares(tmp_path):
    model = logitlab.fit(CLEAN.assign(age=CLEAN.age.map("{}%".format)), "died ~ age", "mle")
    CLEAN.assign(age=CLEAN.age / 100).to_excel(tmp_path / "t.xlsx", index=False)
    with pytest.raises(InputError, match="no % sign"):
        model.predict(tmp_path / "t.xlsx")
    np.testing.assert_allclose(model.predict(CLEAN), logitlab.fit(CLEAN, "died ~ age", "mle").predict(CLEAN))


@pytest.mark.parametrize(
    ("suffix", "declared", "value"),
    [
        ("dta", "%tm", 720),
        ("dta", "%tq", 240),
        ("dta", "%tdDD/NN/CCYY", 21915),
        ("sav", "MOYR8", 13797216000),
        ("xpt", "MONYY7.", 21915),
        ("xpt", "DTDATE9.", 21915 * 86400),
    ],
)
def test_a_declared_date_is_never_a_number(suffix, declared, value, tmp_path):
    path, write = tmp_path / f"t.{suffix}", getattr(pyreadstat, f"write_{suffix.replace('xpt', 'xport')}")
    write(CLEAN.assign(seen=[value, None] * 30), str(path), variable_format={"seen": declared})
    with pytest.raises(InputError, match="holds dates"):
        read(path)
    times = load_table(path, TableSettings(target="died"), aside={"seen": "time"}).aside["seen"]
    assert times.labels == ["2020-01-01"]


def test_a_second_header_is_named_and_can_be_skipped(saved):
    frame = CLEAN.assign(died=np.take(["No", "Yes"], CLEAN.died))
    path = saved(pd.concat([pd.DataFrame([dict.fromkeys(frame, "Response")]), frame]))
    with pytest.raises(InputError, match=r'(?s)\'No\', \'Response\' and \'Yes\'.*data.skip_rows="\[2\]"'):
        read(path)
    assert_clean(read(path, skip_rows=[2]))
    with pytest.raises(InputError, match="the last is 62"):
        read(path, skip_rows=[500])


@pytest.mark.parametrize("counter", [np.arange(1, 61), np.arange(60)[::-1]])
def test_a_counter_is_left_out_whatever_its_name(counter):
    data = read(CLEAN.assign(sno=counter))
    assert_clean(data)
    assert data.notes[0].code == "identifier_left_out"


def test_a_column_that_comes_twice_is_read_once(saved):
    assert_clean(read(saved(CLEAN[[*CLEAN, "age"]])))
    with pytest.raises(InputError, match="2 columns named 'age'"):
        read(saved(pd.concat([CLEAN, CLEAN.age + 1], axis=1)))


def test_arff_is_named(tmp_path):
    (tmp_path / "t.arff").write_text("% A table\n\n@relation t\n@attribute died {0,1}\n@data\n1\n0\n")
    with pytest.raises(InputError, match="ARFF"):
        read(tmp_path / "t.arff")


def test_sas_files_are_read_past_old_text_widths_and_a_broken_catalogue(tmp_path, monkeypatch):
    path = tmp_path / "t.xpt"
    frame, formats = CLEAN.assign(arm=["a", "b"] * 30), {"arm": "$A8."}
    pyreadstat.write_xport(frame, str(path), column_labels={"dose": "in @g"}, variable_format=formats)
    path.write_bytes(path.read_bytes().replace(b"in @g", "in µg".encode("cp1252")))
    (tmp_path / "formats.sas7bcat").write_bytes(b"broken")
    assert [note.code for note in read(path).notes] == ["labels_unread"]
    catalogue = SimpleNamespace(value_labels={"$A": {"a": "active", "b": "blank"}})  # pyreadstat cannot write one
    monkeypatch.setattr(pyreadstat, "read_sas7bcat", lambda *_, **__: ({}, catalogue))
    assert read(path).columns[-1].levels == ("active", "blank")
