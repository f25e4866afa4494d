"""What formulas mean, the designs and blocks that they give, and how those are stored."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from formulaic import model_matrix
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

import logitlab
from logitlab import InputError
from logitlab.arrays.columns import Columns, Indexed
from logitlab.config.schema import TableSettings
from logitlab.data.encoding import Encoding, prepare
from logitlab.data.loading import load_table
from logitlab.formula import factors
from logitlab.model.saved import rewritten
from logitlab.store.migrations import encoding_from_1
from logitlab.store.records import as_json
from logitlab.tables import levels
from logitlab.tables.readers import from_frame

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "a": RNG.normal(size=200).round(2),
        "b": RNG.uniform(1, 9, 200).round(2),
        "flag": RNG.integers(0, 2, 200),
        "grade": RNG.choice([1, 2, 4], 200),
        "site": RNG.choice(["Lyon", "Oslo", "York"], 200),
        "sex": RNG.choice(["f", "m"], 200),
        "y": RNG.integers(0, 2, 200),
    }
)


def dataset(right, frame=TABLE, **settings):
    return load_table(frame, TableSettings.of({"formula": f"y ~ {right}"} | settings))


def cells_of(encoding, values):
    return np.asarray(encoding.table(values))


def design(right, frame=TABLE, smooth=False, **settings):
    data = dataset(right, frame, **settings)
    encoding = prepare(data, smooth)[0]
    return pd.DataFrame(cells_of(encoding, data.values), columns=encoding.terms[1:])


FACTORS = ["a", "log(b)", "site", "sex", "C(grade, Treatment(2))", "poly(b, 2)", "bs(a, df=4)", "I(a > 0)"]


@given(st.lists(st.lists(st.sampled_from(FACTORS), min_size=1, max_size=3, unique=True), min_size=1, max_size=4))
def test_any_set_of_terms_is_coded_as_formulaic_codes_it(terms):
    right = " + ".join(map(":".join, terms))
    ours, theirs = design(right), model_matrix(right, TABLE).iloc[:, 1:]
    assert list(ours) == list(theirs)
    np.testing.assert_allclose(ours, theirs.astype(float), atol=1e-12)


@pytest.mark.parametrize(
    ("right", "expected"),
    [
        ("I((a > 0) + (b > 5))", (TABLE.a > 0) * 1 + (TABLE.b > 5)),
        ("I((a > 0) - (b > 5))", (TABLE.a > 0) * 1 - (TABLE.b > 5)),
        ("I(-(a > 0))", -1 * (TABLE.a > 0)),
        ("I((a > 0) | (b > 5))", (TABLE.a > 0) | (TABLE.b > 5)),
        ("I(~(a > 0) & flag)", (TABLE.a <= 0) & (TABLE.flag == 1)),
        ("I(2 < b <= 5)", (TABLE.b > 2) & (TABLE.b <= 5)),
        ("I((site == 'Oslo') + (sex != 'f'))", (TABLE.site == "Oslo") * 1 + (TABLE.sex == "m")),
    ],
)
def test_comparisons_count_and_logic_stays_logical(right, expected):
    np.testing.assert_array_equal(design(right).iloc[:, 0], expected.astype(float))


def test_columns_of_true_and_false_count_too():
    frame = TABLE.assign(p=TABLE.a > 0, q=np.where(TABLE.flag, "yes", "no"))
    np.testing.assert_array_equal(design("I(p + q)", frame).iloc[:, 0], frame.p + frame.flag)


def test_a_category_acts_on_its_own_term(tmp_path):
    frame = TABLE.assign(grade=TABLE.grade / 2)
    X = design("C(grade) + grade:b + I(grade > 0.7)", frame)
    assert list(X) == ["C(grade)[T.1]", "C(grade)[T.2]", "I(grade > 0.7)", "grade:b"]
    np.testing.assert_allclose(X["grade:b"], frame.grade * frame.b)
    model = logitlab.fit(frame, "y ~ C(grade) + grade:b", "mle")
    frame.to_csv(tmp_path / "t.csv", index=False, float_format="%.3f")
    np.testing.assert_allclose(model.predict(tmp_path / "t.csv"), model.predict(frame))
    assert design("grade:b", categorical=["grade"]).shape[1] == 3


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("10:a", r"Write I\(10 \* a\)"),
        ("a + a^2", r"Write I\(a \*\* 2\)"),
        ("b + log(b)**2", r"Write I\(log\(b\) \*\* 2\)"),
        ("(a)^3", r"Write I\(a \*\* 3\)"),
        ("a*a", r"Write I\(a \*\* 2\)"),
        ("1/b", r"Write I\(1 / b\)"),
        ("b - 50", r"Write I\(b - 50\)"),
        ("a > 0", r"inside I\(\)"),
        ("log(site)", r"site is text or a category, so log\(\) cannot take it"),
        ("I(site > 'Lyon')", "only be compared with == or !="),
        ("I(site == 'oslo')", "Did you mean 'Oslo'"),
        ("C(site, Treatment('Rome'))", "level 'Rome', which site does not have"),
        ("I(a > 0 & b > 5)", "in brackets"),
        ("a | site", r"intercepts: \(1\|site\)"),
        ("(a|site)", r"intercepts: \(1\|site\)"),
        ("a:(1|site)", "cannot be part of an interaction"),
        ("s(a) * sex", "cannot be part of an interaction"),
        ("log(s(b))", "cannot stand inside"),
        ("I(a >)", r"Cannot read I\(a >\)"),
        ("(a", "brackets do not pair up"),
        ("factor(grade)", r"write C\(\)"),
        ("maximum(a, b, flag)", "takes two values"),
        ("rcs(flag, 4)", "too few different values"),
        ("poly(a, +1000000000)", "more than 100 columns"),
        ("numeric(a)", "Cannot work out"),
        ("rcs(a, 2)", "3 knots or more"),
        ("s(log(a))", r"row \d+: the term"),
    ],
)
def test_a_formula_that_would_mislead_is_refused_in_the_users_terms(right, message):
    with pytest.raises(InputError, match=message) as caught:
        design(right)
    assert not any(word in str(caught.value) for word in ("Error", "__", "<unknown>", "dtype"))


def test_a_column_that_is_only_subtracted_gets_a_note():
    assert "'b' has no term" in dataset("a - b").notes[0].text
    assert not dataset(". - b").notes


def test_a_dot_leaves_out_identifiers_and_what_another_term_holds():
    data = dataset(". + s(a) + C(grade) + (1|site)", TABLE.assign(id=range(200)))
    blocks = prepare(data)[0].blocks
    assert [(block.name, block.kind) for block in blocks] == [
        ("b", "number"),
        ("flag", "flag"),
        ("sex", "levels"),
        ("a", "curve"),
        ("C(grade)", "levels"),
        ("site", "group"),
    ]
    assert "'id' identifies the rows" in data.notes[0].text


def test_blocks_say_which_terms_contain_which():
    encoding = prepare(dataset("rcs(a, 4) * sex + C(site, Treatment('York')) + sex:flag"))[0]
    spline, _, site, product, flags = encoding.blocks
    assert (spline.name, spline.bend, spline.stop - spline.start) == ("a", True, 3)
    assert (site.columns, site.reference) == (("site",), "York")
    assert (product.factors, product.kind, flags.kind) == (("a", "sex"), "number", "flag")
    assert [block.start for block in encoding.blocks[1:]] == [block.stop for block in encoding.blocks[:-1]]
    assert flags.stop == len(encoding.terms)


@pytest.mark.parametrize("right", [None, "a + code + code:a", "a + (1|code)"])
def test_thousands_of_levels_stay_an_index(right):
    rows = 30_000
    frame = pd.DataFrame(
        {"a": np.arange(rows) % 7, "code": [f"c{i % 3000}" for i in range(rows)], "y": np.arange(rows) % 2}
    )
    data = dataset(right, frame, **({} if right else {"formula": None, "target": "y"}))
    X = prepare(data)[0].table(data.values)
    assert isinstance(X, Columns) and X.shape[1] >= 3000
    assert sum(part.shape[1] for part in X.parts if not isinstance(part, Indexed)) == 1


def test_a_group_has_every_level_and_none_for_a_new_one():
    data = dataset("(1|site) + a + (1|grade) + grade")
    encoding = prepare(data)[0]
    assert encoding.terms[:4] == ("Intercept", "a", "grade", "(1|site)[Lyon]") and len(encoding.terms) == 9
    (site,) = encoding.grouping  # grade is a slope too, so an unseen value of it cannot be scored
    values = data.values[:2].copy()
    values[0, site] = -1
    assert cells_of(encoding, values)[:, 2:5].sum(axis=1).tolist() == [0, 1]


# From rcspline.eval in R's Hmisc 5.2.
@pytest.mark.parametrize(
    ("x", "count", "knots"),
    [
        (np.arange(1.0, 201), 4, [10.95, 70.65, 130.35, 190.05]),
        (np.arange(1.0, 201), 3, [20.9, 100.5, 180.1]),
        (np.arange(1.0, 51), 5, [5, 14.475, 25.5, 36.525, 46]),
        (np.append(np.zeros(100), np.arange(1.0, 201)), 4, [1, 11.9, 101, 190.1]),
        (np.repeat(np.arange(1.0, 7), 20), 4, [2, 3, 4, 5]),
    ],
)
def test_knots_are_those_of_rms(x, count, knots):
    np.testing.assert_allclose(factors.default_knots(x, count), knots)


def test_a_restricted_spline_spans_the_natural_one_and_is_straight_outside():
    ours = design("rcs(b, [2, 4, 6, 8])").assign(one=1.0)
    natural = design("cr(b, knots=[4, 6], lower_bound=2, upper_bound=8)")
    assert np.linalg.lstsq(ours, natural)[1].max() < 1e-18
    far = factors.restricted_basis(np.array([9.0, 10, 11]), np.array([2.0, 4, 6, 8]))
    np.testing.assert_allclose(np.diff(far, 2, axis=0), 0, atol=1e-12)


def test_counts_place_knots_as_their_rows_would():
    counted = TABLE.assign(w=TABLE.grade)
    stacked = counted.loc[counted.index.repeat(counted.w)]
    weighted = dataset("rcs(a, 4)", counted, weights="w", weights_are="counts")
    assert prepare(weighted)[0].state == prepare(dataset("rcs(a, 4)", stacked))[0].state


def test_smooth_takes_each_plain_number_as_a_curve():
    pd.testing.assert_frame_equal(
        design("a + flag + site + log(b)", smooth=True), design("s(a) + flag + site + log(b)")
    )


@pytest.mark.parametrize(
    ("right", "smooth"), [("site * a", True), ("site + s(a) + site:a", False), ("site + rcs(a, 3) + site:a", False)]
)
def test_a_curve_holds_its_line_so_an_interaction_keeps_its_reference(right, smooth):
    assert [term for term in design(right, smooth=smooth) if ":" in term] == ["site[T.Oslo]:a", "site[T.York]:a"]


def test_an_indicator_follows_each_column_that_had_gaps_in_training():
    frame = TABLE.assign(a=TABLE.a.mask(TABLE.index < 20), site=TABLE.site.mask(TABLE.index >= 190))
    X = design("a + b + site + (1|sex)", frame, missing="indicator")
    assert list(X)[4:7] == ["a[missing]", "site[missing]", "(1|sex)[f]"]
    assert X["a[missing]"].tolist() == frame.a.isna().tolist() and X.a[0] == frame.a.median()
    later = dataset("a + site", frame, missing="indicator").take(np.arange(20, 200))
    assert "a[missing]" not in prepare(later)[0].terms


def test_an_encoding_survives_json_and_scores_each_row_alone():
    frame = TABLE.assign(a=TABLE.a.mask(TABLE.index < 20))
    data = dataset("a + flag + rcs(b, 4):sex + cr(b, df=3) + poly(grade, 2) + (1|site)", frame, missing="indicator")
    encoding = prepare(data, smooth=True)[0]
    loaded = Encoding.load(json.loads(json.dumps(as_json(encoding.dump()), allow_nan=False)))
    assert loaded.layout == encoding.layout
    np.testing.assert_allclose(cells_of(loaded, data.values[5:6]), cells_of(encoding, data.values)[5:6])
    for damage in (
        {"transform_state": {"items": []}},
        {"terms": ["Intercept"]},
        {"fill": [9] * 6},
        {"indicators": [99]},
    ):
        with pytest.raises((ValueError, LookupError)):
            Encoding.load(as_json(encoding.dump()) | damage)


def test_nested_groups_are_the_combinations_that_were_fitted(tmp_path):
    rng = np.random.default_rng(0)
    room = rng.integers(0, 60, 600)
    frame = pd.DataFrame({"school": room // 2, "door": room % 2, "room": room, "x": rng.normal(size=600)})
    frame = frame.assign(y=rng.binomial(1, expit(rng.normal(size=60)[room])))
    train = frame[frame.room != 7]
    by_hand = logitlab.fit(train, "y ~ x + (1|school) + (1|room)")
    for right in ("x + (1|school/door)", "x + (1|school) + (1 | school:door)", ". - door + (1|school/room)"):
        model = logitlab.fit(train, f"y ~ {right}")
        (outer, inner), wanted = model.groups.values(), by_hand.groups["room"]
        assert inner["sd"] == pytest.approx(wanted["sd"]) and len(inner["levels"]) == 59
        model.save(tmp_path / "model.json")
        assert logitlab.load(tmp_path / "model.json").predict(frame) == pytest.approx(by_hand.predict(frame))
    assert list(model.groups) == ["school", "school:room"] and "3:6" in inner["levels"] and len(outer["levels"]) == 30


def test_rows_beyond_a_curve_that_is_held_level_are_found():
    data = dataset("s(a) + bs(log(b), df=4) + rcs(grade, [1, 2, 4])")
    values = data.values[:3].copy()
    values[0, 0], values[1, 1], values[2, 2] = 50, 0.5, 99
    found = prepare(data)[0].held_flat(values)
    assert {name: np.flatnonzero(rows).tolist() for name, rows in found.items()} == {"a": [0], "log(b)": [1]}


VERSION_1 = json.loads(Path(__file__).with_name("formulas_version_1.json").read_text("utf-8"))


@pytest.mark.parametrize("model", VERSION_1["models"], ids=lambda model: model["typed"])
def test_a_released_formula_scores_as_it_did(model):
    """The encodings and risks were written by logitlab 0.1.0."""
    encoding, sheet = Encoding.load(encoding_from_1(model["saved"], rewritten)), from_frame(VERSION_1["rows"])
    read = [
        levels.read_like(sheet, sheet.find(column.name, ""), column, encoding.spelling) for column in encoding.columns
    ]
    intercept, *slopes = model["coefficients"]
    risks = expit(intercept + cells_of(encoding, np.column_stack([found.values for found in read])) @ slopes)
    np.testing.assert_allclose(risks, model["risks"], rtol=1e-12)


def test_adaptive_leaves_a_wide_table_straight_but_does_not_count_its_flags(tmp_path):
    rng = np.random.default_rng(0)
    wide = pd.DataFrame(rng.normal(size=(60, 1000))).add_prefix("x").assign(y=[0, 1] * 30)
    model = logitlab.fit(wide, "y", "adaptive")
    assert model.status == "converged" and len(model.coefficients) == 1001
    model.save(tmp_path / "model.json")
    assert logitlab.load(tmp_path / "model.json").predict(wide) == pytest.approx(model.predict(wide))
    flags = (wide > 0).astype(int).assign(x0=wide.x0)
    assert prepare(dataset(".", flags), smooth=True)[0].blocks[0].kind == "curve"
