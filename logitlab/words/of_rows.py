"""Findings about a table: columns that were left out, or that may not have been read as their maker
meant."""

from collections.abc import Mapping, Sequence
from typing import Any

from logitlab.errors import listing
from logitlab.words.findings import Steps, note
from logitlab.words.numbers import counted
from logitlab.words.shell import as_words

Step = Mapping[str, Any] | None  # advice that quotes cells, and so is no part of the general text


def _advice(purpose: str, step: Step) -> str:
    return f" {purpose}, add {as_words(step)}" if step else ""


@note
def empty_column(column: str) -> str:
    return f"Column '{column}' is empty, and was left out."


@note
def identifier_left_out(column: str, position: int) -> str:
    if not column:
        return f"Column {position}, which has no name, identifies the rows, and was left out."
    return f"Column '{column}' identifies the rows, and was left out. A formula can name it."


@note
def identifier_fitted(column: str, next_steps: Steps) -> str:
    doubt = f"Column '{column}' is named like an identifier, but repeats, and is fitted as a number."
    return doubt + _advice("To leave it out", next_steps[0])


@note
def one_level(column: str, has_others: bool) -> str:
    return f"Column '{column}' has one level only{' in the rows that are kept' * has_others}, so it has no term."


@note
def no_group(column: str) -> str:
    return f"A group is not filled in: rows with no {column} get the average intercept, which flattens the slopes."


@note
def labels_unread(catalogue: str) -> str:
    return f"{catalogue} cannot be read, so the codes that it may label stay as they are."


@note
def term_removed(column: str) -> str:
    return f"'{column}' has no term, as '-' in a formula removes terms. For a difference, write I(a - b)."


@note
def percentages(column: str) -> str:
    return f"Column '{column}' holds percentages, so its slope is per percentage point."


@note
def partly_labelled(column: str, next_steps: Steps) -> str:
    doubt = f"Column '{column}' has labels for only some of its values, so it is fitted as a number."
    return doubt + _advice("For a category", next_steps[0])


@note
def grade_read_as_gap(column: str, *, grade: str = "a word", step: Step = None) -> str:
    doubt = f"Among the numbers of {column}, {grade} is read as a missing value."
    return doubt + _advice("If they are all grades", step)


@note
def spellings_merged(columns: list[str], next_steps: Steps, *, example: str = "") -> str:
    doubt = f"In {listing(columns)}, like spellings are read as one level{example}."
    return doubt + _advice("To keep them apart", next_steps[0])


@note
def gap_words(columns: list[str], as_levels: bool, *, words: Sequence[str] = (), step: Step = None) -> str:
    subject = listing(map(repr, words)) or "a word for a gap"
    start = f"In {listing(columns)}, {subject} {'are' if len(words) > 1 else 'is'} read as a"
    if as_levels:
        return f"{start} level, since this table marks its own gaps." + _advice("For a missing value", step)
    return f"{start} missing value." + _advice("For a level", step)


@note
def likely_codes(
    columns: list[str],
    rows: list[int],
    *,
    codes: Sequence[str] = (),
    step: Step = None,
) -> str:
    """The three lists have an item for each code."""
    codes = codes or ["A value"] * len(columns)
    found = listing(f"{code} in {name} ({counted(count, 'row')})" for code, name, count in zip(codes, columns, rows))
    doubt = "stand apart, and are fitted as numbers" if len(rows) > 1 else "stands apart, and is fitted as a number"
    return f"{found} {doubt}." + _advice("If that is a code for a missing value", step)


@note
def unseen_levels(column: str, rows: int, table: str, as_new_groups: bool) -> str:
    fate = "scored as new groups" if as_new_groups else "left out"
    return f"In {rows:,} of the rows of {table}, {column} has a level that was not fitted. They are {fate}."
