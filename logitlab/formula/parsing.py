"""Reading a formula, with column names as people write them. formulaic expands it into terms."""

import ast
import math
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize

from logitlab.errors import InputError
from logitlab.formula import expressions
from logitlab.formula.expressions import ALIAS, GROUP, Term, alias, columns_in, function_of, named, tree
from logitlab.tables.sheet import Finder, tidy

MAX_LENGTH, MAX_FORMULA_TERMS = 100_000, 20_000
_HIGHEST_POWER = 99  # any sum is past the limit long before
_REPEATS_IN_A_POWER = 10  # an allowance, as (a + b + c)**2 lists each term several times
_STRING = r""""[^"]*"|'[^']*'"""
_QUOTED = rf"""Q\((?P<q>["'])(?P<patsy>.*?)(?P=q)\)|`(?P<ticked>[^`]*)`|(?P<string>{_STRING})"""
_DOT = r"(?<![\w.)])\.(?![\w.])"
_NUMBER = re.compile(r"\.?\d")
_GROUP = re.compile(r"(?<!\w)\(\s*1\s*\|(\s*v\d+__\s*(?:[:/]\s*v\d+__\s*)*)\)")
_HOLDS_ITS_COLUMNS = re.compile(rf"(?:C|s|rcs)\(v\d+__[,)]|{GROUP}")


def _groupings(match: re.Match[str]) -> str:
    """As in lme4, (1|a/b) is (1|a) + (1|a:b)."""
    nested = accumulate(match[1].split("/"), "{}:{}".format)
    return "(" + " + ".join(f"{GROUP}({', '.join(map(alias, columns_in(one)))})" for one in nested) + ")"


def with_aliases(text: str, names: Sequence[str]) -> str:
    """Column j becomes vj__, and (1|site) becomes a call."""
    if len(text) > MAX_LENGTH:
        raise InputError(f"The formula is longer than the limit of {MAX_LENGTH:,} characters.")
    names = _tickable(names)
    matches = Finder(names)
    written = (name for name in sorted(names, key=len, reverse=True) if re.search(r"[^\W\d]", name))
    bare = "|".join(re.sub(r"(\\ |_)+", r"[\\s_]+", re.escape(name)) for name in written) or "(?!)"

    def replacement(match: re.Match[str]) -> str:
        if match["string"]:
            return match[0]
        name = tidy(match["patsy"] or match["ticked"] or match["bare"] or "")
        found = matches(name)
        if not found:
            raise expressions.no_such_column(name, names)
        if len(found) > 1:
            raise InputError(f"The table has {len(found)} columns named '{name}'. Rename or remove one.")
        return alias(found[0])

    # A name before "(" is a function, before "=" a keyword, and "np." or "contr." a namespace.
    pattern = rf"{_QUOTED}|(?<![\w.])(?P<bare>{bare})(?![\w.(]|\s*=(?!=))"
    return _GROUP.sub(_groupings, re.sub(pattern, replacement, text, flags=re.IGNORECASE))


def _check_expansion(text: str) -> None:
    """Refuse a formula whose products would take formulaic minutes just to list."""
    for product in re.split(r"[+-](?![^()]*\))", text):
        sizes = [part.count("+") + 1 for part in re.split(r"(?<!\*)[*:](?!\*)", product)]  # the terms of each sum
        if power := re.search(r"\)\s*(?:\*\*|\^)\s*(\d+)\s*$", product):
            terms = sizes[-1] ** min(int(power[1]), _HIGHEST_POWER) // _REPEATS_IN_A_POWER
        else:
            terms = math.prod(size + 1 for size in sizes) if "*" in product else math.prod(sizes)
        if terms > MAX_FORMULA_TERMS:
            raise InputError(f"The formula expands past the limit of {MAX_FORMULA_TERMS:,} terms.")


def _words(aliased: str, names: Sequence[str]) -> list[str]:
    """The operators, brackets and factors in order, once it is sure that each can be read."""
    unquoted = re.sub(_STRING, "0", aliased)
    if re.search("['\"`]", unquoted):
        raise InputError("Cannot read the formula: a quotation mark is not closed.")
    if unquoted.count("(") != unquoted.count(")"):
        raise InputError("Cannot read the formula: its brackets do not pair up.")
    words = []
    for token in tokenize(aliased):
        word = token.token
        kind = token.kind and token.kind.value
        if kind == "name" and not ALIAS.fullmatch(word):
            phrase = re.search(rf"(?<![\w.]){re.escape(word)}( +[^\W\d]\w*)*", aliased)
            raise expressions.no_such_column(named(phrase[0] if phrase else word, names), names)
        if kind == "operator" and "|" in word:
            raise InputError(
                "In a formula, '|' is only for group intercepts: (1|site), (1|school/room) for nested groups, or "
                "(1|a) + (1|b) for crossed ones. Write a * b for an interaction, or I((a > 0) | (b > 0)) for 'or'."
            )
        if kind == "operator" and not re.fullmatch(r"[-+*/:^ ]+|in", word):
            raise InputError(
                f"Cannot read the formula at '{word}'. Join terms with +, and put a comparison inside I(), as in "
                "died ~ sex + I(age > 60)."
            )
        if kind in ("name", "python"):
            shown = named(word, names)[:80]
            try:
                expressions.check(tree(word.strip()), names, shown)
            except SyntaxError:
                raise InputError(
                    f"Cannot read {shown} in the formula: a value, a comma or an operator is "
                    "missing or out of place. To test for equality, write ==."
                ) from None
        words.append(word)
    return words


def _check_arithmetic(words: list[str], names: Sequence[str]) -> None:
    """Outside I(), operators combine terms, so that arithmetic would vanish or change its meaning without a word."""
    unbracketed = re.sub(r"\(\0([^\0]+)\0\)", r"\1", "\0".join(words)).split("\0")
    padded = ["(", *unbracketed, ")"]
    for left, operator, right in zip(padded, padded[1:], padded[2:]):
        if operator in ("^", "**") and left != ")":
            meant = f"{left} ** {right}"
        elif operator in (":", "*") and left == right:
            meant = f"{left} ** 2"
        elif operator in (":", "*", "/") and (_NUMBER.match(left) or _NUMBER.match(right)):
            meant = f"{left} {operator.replace(':', '*')} {right}"
        elif operator in ("+", "-") and _NUMBER.match(right) and right not in ("0", "1"):
            meant = f"{left} {operator} {right}"
        else:
            continue
        shown = re.sub(r"^\)|\($", "(...)", left + operator + right)
        meant = re.sub(r"^\)|\($", "(...)", meant)
        message = f"In a formula, {shown} combines terms and is not arithmetic. Write I({meant})."
        raise InputError(named(message, names))


def _terms(aliased: str, names: Sequence[str], typed: bool) -> tuple[Term, ...]:
    """Without the intercept, in order of degree, and with the groups last."""
    try:
        words = _words(aliased, names)
        if typed:
            _check_arithmetic(words, names)
        _check_expansion(aliased)
        terms = [tuple(factor.expr for factor in term.factors) for term in Formula(aliased)]
    except (FormulaicError, SyntaxError, RecursionError):
        raise InputError(
            f"Cannot read the formula '{named(aliased, names).strip()[:80]}'. Each +, -, * or : needs a term on both "
            "sides, and each term needs one of them before the next."
        ) from None
    if ("1",) not in terms:
        raise InputError("Every model has an intercept. Remove '- 1' or '0 +' from the formula.")
    terms.remove(("1",))
    for term in terms:
        if not columns_in(":".join(term)):
            raise InputError(f"The term {':'.join(term)} names no column.")
        alone = [factor for factor in term if function_of(tree(factor)) in ("s", GROUP)]
        if alone and len(term) > 1:
            advice = "A spline can, as in rcs(age, 4) * sex." if alone[0].startswith("s(") else "Add it with +."
            raise InputError(f"{named(alone[0], names)} cannot be part of an interaction. {advice}")
    return tuple(sorted(terms, key=lambda term: term[0].startswith(GROUP)))


def _tickable(names: Sequence[str]) -> list[str]:
    return [name.replace("`", "'") for name in names]


@lru_cache(maxsize=32)
def stored_terms(text: str, names: tuple[str, ...]) -> tuple[Term, ...]:
    """The terms of a formula as `written` gave it."""
    return _terms(with_aliases(text, names), names, typed=False)


def written(terms: Sequence[Term], names: Sequence[str]) -> str:
    """The right-hand side as it is stored: expanded, with exact names in backticks."""

    def factor(text: str) -> str:
        return text if isinstance(tree(text), ast.Call | ast.Name | ast.Constant) else f"{{{text}}}"

    return named(" + ".join(["1", *(":".join(map(factor, term)) for term in terms)]), _tickable(names), "`")


def has_dot(aliased: str) -> bool:
    return bool(re.search(_DOT, re.sub(_STRING, "", aliased)))


def typed_terms(aliased: str, names: Sequence[str], spare: Sequence[int]) -> tuple[Term, ...]:
    """A dot stands for the `spare` columns, less those with a term such as s(x) in their place."""
    everything = f"({' + '.join(map(alias, spare)) or 1})"
    text = re.sub(f"({_STRING})|{_DOT}", lambda match: match[1] or everything, aliased)
    terms = _terms(text, names, typed=True)
    holders = [term for term in terms if len(term) == 1 and _HOLDS_ITS_COLUMNS.match(term[0])]
    held = {(alias(j),) for j in expressions.used_columns(holders) if has_dot(aliased)}
    return tuple(term for term in terms if term not in held)
