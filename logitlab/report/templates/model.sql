{# A frozen model in the SQL that SQLite, DuckDB and PostgreSQL share. report/export.py describes the operations.
   Where NumPy would give no number, some of those engines would raise an error, so these give NULL. #}
{% set operations = {
  "add": "{0} + {1}",
  "subtract": "{0} - {1}",
  "multiply": "{0} * {1}",
  "divide": "{0} / NULLIF(1e0 * {1}, 0)",
  "floor_divide": "FLOOR(({0}) / NULLIF(1e0 * ({1}), 0))",
  "remainder": "{0} - {1} * FLOOR({0} / NULLIF(1e0 * {1}, 0))",
  "negative": "0 - {0}",
  "positive": "{0}",
  "whole_power": "POWER({0}, {1})",
  "power": "POWER(CASE WHEN {0} > 0 OR ({0} = 0 AND {1} >= 0) OR ({0} < 0 AND {1} = FLOOR({1})) THEN {0} END, {1})",
  "log": "LN(CASE WHEN {0} > 0 THEN {0} END)",
  "log2": "LN(CASE WHEN {0} > 0 THEN {0} END) / LN(2e0)",
  "log10": "LN(CASE WHEN {0} > 0 THEN {0} END) / LN(10e0)",
  "log1p": "LN(CASE WHEN {0} > -1 THEN 1 + ({0}) END)",
  "exp": "CASE WHEN {0} < -700 THEN 0 WHEN {0} < 709 THEN EXP({0}) END",
  "sqrt": "SQRT(CASE WHEN {0} >= 0 THEN {0} END)",
  "abs": "ABS({0})",
  "sin": "SIN({0})",
  "cos": "COS({0})",
  "minimum": "CASE WHEN {0} < {1} THEN {0} WHEN {0} >= {1} THEN {1} END",
  "maximum": "CASE WHEN {0} > {1} THEN {0} WHEN {0} <= {1} THEN {1} END",
  "eq": "CAST({0} = {1} AS INTEGER)",
  "ne": "CAST({0} <> {1} AS INTEGER)",
  "lt": "CAST({0} < {1} AS INTEGER)",
  "le": "CAST({0} <= {1} AS INTEGER)",
  "gt": "CAST({0} > {1} AS INTEGER)",
  "ge": "CAST({0} >= {1} AS INTEGER)",
  "logical_and": "CAST(({0}) * ({1}) <> 0 AS INTEGER)",
  "logical_or": "CAST(ABS({0}) + ABS({1}) <> 0 AS INTEGER)",
  "logical_not": "CAST({0} = 0 AS INTEGER)",
  "or": "COALESCE({0}, {1})",
  "gap": "CAST({0} IS NULL AS INTEGER)",
  "odds": "EXP(CASE WHEN {0} < -300 THEN -300 WHEN {0} > 300 THEN 300 ELSE {0} END)",
  "risk": "1 / (1 + EXP(CASE WHEN {0} < -300 THEN 300 WHEN {0} > 300 THEN -300 ELSE 0 - ({0}) END))",
  "mean": "AVG({0})",
  "above_zero": "CASE WHEN {0} = 0 THEN 1e-300 ELSE {0} END",
  "zero": "0 * {0}",
} %}

{# With an exponent, as DuckDB would take it for a decimal without one. #}
{% macro number(value) %}
{% set digits = "NULL" if value is none else value|float|string %}
{{ digits if value is none or "e" in digits else digits.removesuffix(".0") ~ "e0" }}
{%- endmacro %}

{% macro value(key) %}{{ key }}{% endmacro %}

{% macro identifier(name) %}"{{ name.replace('"', '""') }}"{% endmacro %}

{% macro literal(text) %}'{{ text.replace("'", "''") }}'{% endmacro %}

{% macro sum() -%}
  {{ varargs[0]|text }}
  {%- for part in varargs[1:]|map("text") %} {{ signed(part) }}{% endfor %}
{%- endmacro %}

{% macro signed(part) %}{{ "- " ~ part[1:] if part.startswith("-") else "+ " ~ part }}{% endmacro %}

{% macro level(subject, j, results, other) %}
CASE {{ subject|text }}
{% for code, result in results.items() %}
  WHEN {{ code }} THEN {{ result|text|indent(2) }}
{% endfor %}
{% if other %}
  ELSE {{ other|text }}
{% endif %}
END
{%- endmacro %}

{% macro piece(x, knots, results) %}
{% set subject = x|text|indent(2) %}
CASE
{% for knot in knots %}
  WHEN {{ subject }} < {{ knot|text }} THEN {{ results[loop.index0]|text|indent(2) }}
{% endfor %}
  WHEN {{ subject }} >= {{ knots[-1]|text }} THEN {{ results[-1]|text|indent(2) }}
END
{%- endmacro %}

{# A cell as its number, or as its level's position: -1 if that is unseen, and NULL for a gap.
   Without `t.`, SQLite would take a column that the table lacks for text. #}
{% macro reading(input) %}
{% set cell = "t." ~ identifier(input.name) %}
{% set spelling = model.encoding.spelling %}
{# The codes of data.missing_values that hold in this column, as text and as numbers. #}
{% set found = namespace(texts=[], numbers=[]) %}
{% for entry in spelling.missing_values if entry.rpartition(":")[0]|name_key in ("", input.name|name_key) %}
{% set code = entry.rpartition(":")[2] %}
{% set found.texts = found.texts + [code] %}
{% set found.numbers = found.numbers + ([code|float] if code|float(none) is number and code|float|abs < 1e308 else []) %}
{% endfor %}
{% set words = (input.levels or (["0", "1"] if input.name in spelling.flags else []))|spellings %}
{% set gap_list %}
{% for gap in gaps.difference(words).union(found.texts, found.numbers|map("string"))|sort(case_sensitive=true) %}
{{ literal(gap|lower) }}{{ ", " if not loop.last else "" }}{% endfor %}
{% endset %}
{% if words %}
{% set text = "TRIM(CAST(" ~ cell ~ " AS TEXT))" %}
{% set levels = input.levels or [] %}
{% if " " in levels|join %}
{% set text = "REPLACE(REPLACE(" ~ text ~ ", '   ', ' '), '  ', ' ')" %}
{% endif %}
{# Letter case and a last full stop make no difference, unless they tell two levels apart. #}
{% set any_case = levels|map("trim", ".")|unique|list|length == levels|length %}
CASE WHEN LOWER({{ text }}) NOT IN ({{ gap_list }})
  THEN CASE {{ "RTRIM(LOWER(" ~ text ~ "), '.')" if any_case else text }}
{% for word, code in words.items() %}
{% if not any_case %}
    WHEN {{ literal(word) }} THEN {{ code }}
{% elif not word.isascii() %}
    WHEN LOWER({{ literal(word.rstrip(".")) }}) THEN {{ code }}
{% elif word == word|lower or word|lower not in words %}
    WHEN {{ literal(word.lower().rstrip(".")) }} THEN {{ code }}
{% endif %}
{% if word.lstrip("-").isdigit() %}
    WHEN '{{ word }}.0' THEN {{ code }}
{% endif %}
{% endfor %}
    ELSE {{ -1 if input.levels else "NULLIF(CAST(" ~ text ~ " AS DOUBLE PRECISION), 0)" }}
  END END
{%- else %}
{% if input.name in spelling.percentages %}
{% set bare = "TRIM(REPLACE(CAST(" ~ cell ~ " AS TEXT), '%', ''))" %}
{% set cast = "CAST(CASE WHEN LOWER(" ~ bare ~ ") NOT IN (" ~ gap_list ~ ") THEN " ~ bare ~ " END AS DOUBLE PRECISION)" %}
{% else %}
{% set cast = "CAST(" ~ cell ~ " AS DOUBLE PRECISION)" %}
{% endif %}
CASE WHEN {{ "" if input.name in spelling.percentages else cell ~ " = " ~ cast ~ " AND " }}ABS({{ cast }}) < 1e308
{%- for code in found.numbers %} AND {{ cast }} <> {{ code|text }}{% endfor %} THEN {{ cast }} END
{%- endif %}
{% endmacro %}

{% macro inputs() %}
(SELECT
{% for input in model.inputs %}
  {{ reading(input) }} AS {{ input.key }},
{% endfor %}
{% if model.draws %}
  ROW_NUMBER() OVER () AS "_row number",
{% endif %}
  t.*
FROM {% for part in table.split(".") %}{{ "." if not loop.first else "" }}{{ identifier(part) }}{% endfor %} AS t)
{%- endmacro %}

{# In brackets of 100 terms, as SQLite limits the depth of an expression. #}
{% macro scored(source, fence="") %}
(SELECT
{% for key, terms in model.scores.items() %}
{% for batch in terms|batch(100) %}
  {{ "(" if loop.first else "+ (" }}{{ batch[0][1]|text|indent(2) }}
{% for name, term in batch[1:] %}
  {{ signed(term|text)|indent(2) }}
{% endfor %}
  ){{ " AS " ~ key ~ "," if loop.last else "" }}
{% endfor %}
{% endfor %}
  t.*
FROM {{ source }} AS t{{ fence }})
{%- endmacro %}

{# A row once for each draw, after these steps. The fence keeps an engine from working a step out wherever it is used. #}
{% macro filled(steps, fence) %}
{% if steps %}
(SELECT
{% for key, step in steps[-1].items() %}
  {{ step|text|indent(2) }} AS {{ key }},
{% endfor %}
  t.*
FROM {{ filled(steps[:-1], fence) }} AS t{{ fence }})
{%- else %}
(
{% for _ in model.draws.values()|first %}
{% set draw = loop.index0 %}
  {{ "" if loop.first else "UNION ALL " }}SELECT {% for key, values in model.draws.items() %}
{{ values[draw]|text }} AS {{ key }}{{ ", " if not loop.last else "" }}{% endfor %}

{% endfor %}
)
{%- endif %}
{% endmacro %}

{% macro document() %}
SELECT
{% for name, risk in model.risks.items() %}
{% if model.draws %}
{% set fence = " LIMIT " ~ model.draws.values()|first|length ~ " OFFSET 0" %}
  (SELECT {{ risk|text }}
FROM {{ scored(filled(model.steps, fence), fence) }} AS t) AS {{ identifier(name) }},
{% else %}
  {{ risk|text }} AS {{ identifier(name) }},
{% endif %}
{% endfor %}
  t.*
FROM {{ inputs() if model.draws else scored(inputs()) }} AS t
{% if model.draws %}
{# DuckDB would shuffle the rows for the subquery. #}
ORDER BY "_row number"
{% endif %}
{% endmacro %}
