"""Every setting, with its type, range, default, tasks and name in Python.

Where a group has options, such as `strategy=posterior`, the option's file in conf/ says which of
the group's settings it has, and gives their values.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar, get_type_hints

import msgspec
from msgspec import Meta, inspect

from logitlab.config.lookup import instantiate, option, options
from logitlab.errors import InputError, listing, suggestion

Task = Literal["fit", "compare", "predict", "calibrate", "export", "plan", "report", "ui"]
# Where results go and how they are computed, which changes no number.
RUNNING = ("out", "tracking", "parallel")


class For:
    """Marks the tasks that use a setting, where they are not its group's."""

    def __init__(self, *tasks: str) -> None:
        self.tasks = tasks


def between(least: float, most: float) -> Meta:
    return Meta(ge=least, le=most)


_ANALYSES = ("fit", "compare")
_FITTING = (*_ANALYSES, "experiment")
_ASSESSING = (*_FITTING, "calibrate")
_READING = (*_ASSESSING, "predict")
_EVERY_TASK = (*_READING, "export", "plan", "report", "ui")

T = TypeVar("T")
InAnalyses = Annotated[T, For(*_ANALYSES)]
InAssessing = Annotated[T, For(*_ASSESSING)]
InReading = Annotated[T, For(*_READING)]
InEveryTask = Annotated[T, For(*_EVERY_TASK)]

_BY_OPTION: Any = None  # the default is in the file of each option that has the setting

# The command line takes these literally. A source is a path, or in Python the table or the model
# itself.
Text = Annotated[str | None, "text"]
Texts = Annotated[tuple[str, ...], "texts"]
Source = Annotated[Any, "source"]

Share = Annotated[float, Meta(gt=0, lt=1)]
Finite = Annotated[float, between(-1e12, 1e12)]
Spread = Annotated[float, between(1e-12, 1e12)]
Positive = Annotated[float, Meta(gt=0, le=1e300)]
Steps = Annotated[int, between(1, 10**6)]
Count = Annotated[int, Meta(ge=1)]
Fraction = Annotated[float, between(0, 1)]
Policy = Literal["drop", "error", "impute", "indicator", "multiple"]
IntervalMethod = Literal["auto", "profile", "wald", "sandwich"]


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _in_words(kind: Any) -> list[str]:
    """Each thing that a value of this type may be."""
    if isinstance(kind, inspect.UnionType):
        return [words for member in kind.types for words in _in_words(member)]
    if isinstance(kind, inspect.LiteralType):
        return list(map(str, kind.values))
    if isinstance(kind, inspect.IntType | inspect.FloatType):
        ends = {"above": kind.gt, "at least": kind.ge, "below": kind.lt, "at most": kind.le}
        bounds = " and ".join(f"{word} {end:,.8g}" for word, end in ends.items() if end is not None)
        noun = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
        return [f"{noun} ({bounds})" if bounds else noun]
    if isinstance(kind, inspect.VarTupleType):
        return [f"a list of up to {kind.max_length or 'many'}, each {_in_words(kind.item_type)[0]}"]
    return ["true", "false"] if isinstance(kind, inspect.BoolType) else []


def _texts(value: Any) -> list[str]:
    """Codes by column, {age: [999]}, become age:999."""
    if isinstance(value, Mapping):
        return [f"{name}:{code}" for name, codes in value.items() for code in as_list(codes)]
    return [str(item) for item in as_list(value)]


def _marks(hint: Any) -> tuple[Any, ...]:
    return getattr(hint, "__metadata__", ())


def without_numpy(value: Any) -> Any:
    if type(value) is dict:
        return {key: without_numpy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return list(map(without_numpy, value))
    return value.tolist() if hasattr(type(value), "tolist") else value


def checked(key: str, value: Any, hint: Any) -> Any:
    """The value as the type that `hint` describes, or else an error in the user's words."""
    marks = _marks(hint)
    if "source" in marks or hint is Any:
        return value
    value = without_numpy(value)
    if "texts" in marks:
        value = _texts(value)
    elif "list" in marks:
        value = as_list(value)
    elif "text" in marks and not isinstance(value, dict | None):
        value = str(value)
    try:
        return msgspec.convert(value, hint, strict=False)
    except msgspec.ValidationError as error:
        allowed = _in_words(inspect.type_info(hint))
        if not allowed:
            raise InputError(f"{key} is not laid out as the manual describes: {error}.") from None
        if isinstance(value, str) and all(map(str.isidentifier, allowed)):
            raise InputError(f"{key}={value} is not known. {suggestion(value, allowed)}") from None
        raise InputError(f"{key} must be {' or '.join(allowed)}; got {str(value)[:100]}.") from None


class Group(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    PREFIX: ClassVar[str] = ""
    TASKS: ClassVar[tuple[str, ...]] = _FITTING
    # A setting's name in Python, where that is not its last name.
    KEYWORDS: ClassVar[dict[str, str]] = {}

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """The defaults, with the given values checked and laid over them."""
        hints = hints_of(cls)
        if key := min(given.keys() - hints.keys(), default=None):
            raise InputError(f"{cls.PREFIX}{key} is not a setting. {suggestion(key, hints)}")
        return cls(**{key: checked(cls.PREFIX + key, value, hints[key]) for key, value in given.items()})

    def but(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)

    def as_dict(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self)


@cache
def hints_of(group: type[Group]) -> dict[str, Any]:
    hints = get_type_hints(group, include_extras=True)
    return {name: hints[name] for name in group.__struct_fields__}


class RunSettings(Group, frozen=True):
    """Those outside the groups."""

    task: InEveryTask[Task] = "fit"
    strategies: Annotated[Any, For("compare", "experiment")] = None
    corrections: Annotated[Any, For("compare", "experiment")] = None
    model: Annotated[Source, For("predict", "calibrate", "export")] = None
    reasons: Annotated[int, between(0, 100), For("predict")] = 0
    table: Annotated[str, "text", For("export")] = "new_rows"
    update: Annotated[Literal["intercept", "slope"] | None, For("calibrate")] = None
    experiment: Annotated[Source, For("experiment")] = None
    replicates: Annotated[Annotated[int, between(1, 10**7)] | None, For("experiment")] = None
    study: Annotated[Text, For("report")] = None
    exposure: InAnalyses[Annotated[str | dict[str, list[float | str]] | None, "text"]] = None
    modifier: Annotated[Text, For("fit")] = None
    interval: InAnalyses[IntervalMethod] = "auto"
    seed: InEveryTask[Annotated[int, between(0, 2**63 - 1)]] = 0
    out: InEveryTask[Text] = None
    port: Annotated[int, between(1, 65535), For("ui")] = 5000

    def __post_init__(self) -> None:
        if self.modifier and not self.exposure:
            raise InputError("modifier needs an exposure, whose effect it modifies, as in exposure=rx modifier=sex.")
        if isinstance(self.exposure, dict) and [len(values) for values in self.exposure.values()] != [2]:
            raise InputError("exposure takes one column, by itself or with two values, as in exposure={age:[40,60]}.")

    @property
    def interaction(self) -> tuple[str, str] | None:
        """The exposure's column and the modifier's, whose product the formula must have."""
        if not (self.modifier and self.exposure):
            return None
        column = self.exposure if isinstance(self.exposure, str) else min(self.exposure)
        return column, self.modifier


class SharedSettings(Group, frozen=True):
    """Those that a run gives to each of its entries, and that an entry may set for itself."""

    correction: Literal["none", "weight", "undersample", "oversample", "smote"] = "none"
    repair: InAnalyses[bool] = False
    population_prevalence: InAnalyses[Share | None] = None
    multiclass: Literal["softmax", "ovr"] | None = None
    smote_amount: Literal["exact", "whole"] = "exact"


class EntrySettings(Group, frozen=True):
    """Those of one entry, whatever its strategy."""

    PREFIX = "strategy."

    label: Text = None
    formula: Text = None
    missing: Policy | None = None
    frame: bool = False
    column: Text = None
    _target_: str | None = None


class OptionGroup(Group, frozen=True):
    """Only the settings of the named option have values."""

    name: str = ""

    @classmethod
    def named(cls, name: str, given: Mapping[str, Any]) -> Self:
        group = cls.PREFIX.rstrip(".")
        own = option(group, name)
        if key := min(given.keys() - own.keys(), default=None):
            owners = [f"{group}={other}" for other in options(f"conf/{group}") if key in option(group, other)]
            if group == "data" and key in hints_of(TableSettings):
                owners = ["data=file"]
            advice = f"It belongs to {' or '.join(owners[:3])}."
            if not owners:
                advice = suggestion(key, sorted(own.keys() - {"name", "_target_"}))
            raise InputError(f"{group}.{key} is not a setting of {group}={name}. {advice}")
        return cls.of({key: value for key, value in own.items() if key in hints_of(cls)} | dict(given))

    def as_dict(self) -> dict[str, Any]:
        own = option(self.PREFIX.rstrip("."), self.name)
        return {key: getattr(self, key) for key in own if key in self.__struct_fields__}


class StrategySettings(OptionGroup, frozen=True):
    PREFIX = "strategy."

    max_iter: Steps = _BY_OPTION
    learning_rate: Annotated[float, Meta(gt=0, lt=2)] = _BY_OPTION
    patience: Steps = _BY_OPTION
    min_improvement: Fraction = _BY_OPTION
    validation_fraction: Annotated[float, between(0.01, 0.5)] = _BY_OPTION
    penalty: Positive | Literal["auto"] = _BY_OPTION
    l1_ratio: Fraction = _BY_OPTION
    path_length: Annotated[int, between(2, 1000)] = _BY_OPTION
    draws: Annotated[int, between(4, 10**6)] = _BY_OPTION
    tune: Steps = _BY_OPTION
    chains: Annotated[int, between(2, 64)] = _BY_OPTION
    target_accept: Share = _BY_OPTION
    sampler: Literal["auto", "pymc", "compiled"] = _BY_OPTION

    def __post_init__(self) -> None:
        if self.name == "laplace" and self.draws < 100:
            raise InputError(f"strategy.draws must be at least 100 for laplace; got {self.draws}.")


class BuiltInSettings(OptionGroup, frozen=True):
    """The synthetic sets, and the breast cancer table."""

    PREFIX = "data."

    n: Annotated[int, Meta(ge=2)] = _BY_OPTION
    p: Count = _BY_OPTION
    prevalence: Share = _BY_OPTION
    exact: bool = False
    signal: Annotated[float, between(0, 50)] = _BY_OPTION
    correlation: Annotated[float, between(0, 0.999999)] = _BY_OPTION
    active: Count | None = None
    margin: Annotated[float, between(0, 100)] = _BY_OPTION
    flagged: Share = _BY_OPTION
    classes: Annotated[int, between(3, 26)] = 2
    intercept: Finite = _BY_OPTION
    coefficient: Finite = _BY_OPTION
    confounding: Finite = _BY_OPTION
    omitted: Finite = _BY_OPTION
    observe_omitted: bool = False
    outlier: Finite | None = None
    outlier_label: Literal["wrong", "right"] = "wrong"


class TableSettings(Group, frozen=True):
    PREFIX = "data."

    name: Literal["file"] = "file"
    path: InReading[Source] = None
    formula: Text = None
    target: InAssessing[Text] = None
    event: InAssessing[Text] = None
    weights: InAssessing[Text] = None
    weights_are: InAssessing[Literal["counts", "sampling"] | None] = None
    trials: InAssessing[Text] = None
    offset: Text = None
    groups: InAssessing[Text] = None
    missing: InAssessing[Policy | None] = None
    imputations: Annotated[int, between(2, 1000)] = 20
    missing_values: InReading[Texts] = ()
    literal: InReading[Texts] = ()
    exclude: Texts = ()
    categorical: Texts = ()
    sheet: InReading[Text] = None
    header: InReading[bool | None] = None
    skip_rows: InReading[Annotated[tuple[Count, ...], "list"]] = ()
    dates: Literal["day_first", "month_first", "year_first"] | None = None
    century_from: Annotated[int, between(1000, 2900)] | None = None
    decimal: InReading[Literal["point", "comma"] | None] = None
    prediction: Annotated[Text, For("calibrate")] = None
    id: Annotated[Text, For("predict")] = None
    # A user's function that gives the table, kept as its path with its arguments.
    _target_: Any = None

    def __post_init__(self) -> None:
        if self.weights_are and not self.weights:
            raise InputError("data.weights_are says what data.weights means, so it needs data.weights.")

    def source(self) -> Any:
        """A path or a frame."""
        return self.path if self._target_ is None else instantiate(self._target_["_target_"], self._target_)


DataSettings = TableSettings | BuiltInSettings


def data_settings(given: Mapping[str, Any]) -> DataSettings:
    """A path or a `_target_` makes it a table. The function takes whatever is not a table's
    setting."""
    table = {key: value for key, value in given.items() if key in hints_of(TableSettings)}
    if "_target_" in given:
        call = {key: value for key, value in given.items() if key not in table or key == "_target_"}
        return TableSettings.of(table | {"name": "file", "_target_": call})
    name = given.get("name", "file" if "path" in given else DEFAULT_OPTIONS["data"])
    if name != "file":
        return BuiltInSettings.named(name, given)
    for key in given.keys() & hints_of(BuiltInSettings).keys() - table.keys():
        raise InputError(f"data.{key} is not a setting of data=file. It belongs to the synthetic sets.")
    return TableSettings.of(given)


class TermPrior(Group, frozen=True):
    sd: Spread
    mean: Finite = 0.0


class PriorSettings(Group, frozen=True):
    PREFIX = "prior."
    KEYWORDS = {"sd": "prior_sd", "family": "prior_family", "df": "prior_df", "terms": "prior_terms"}

    sd: Spread | Literal["learn", "auto"] = "learn"
    standardize: Literal["numbers"] | bool = "numbers"
    intercept_sd: Spread | None = None
    family: Literal["normal", "student_t", "horseshoe"] = "normal"
    df: Annotated[float, between(0.5, 1e6)] | None = None
    terms: dict[str, TermPrior] | None = None

    def __post_init__(self) -> None:
        if self.intercept_sd and "Intercept" in (self.terms or {}):
            raise InputError("prior.intercept_sd and prior.terms both give the intercept a prior. Keep one.")
        if self.df and self.family != "student_t":
            raise InputError("prior.df applies only to prior.family=student_t.")
        if self.sd == "auto" and self.family != "normal":
            raise InputError(f"prior.sd=auto tunes a normal prior. For prior.family={self.family}, use prior.sd=learn.")

    def as_dict(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)


class EvalSettings(Group, frozen=True):
    PREFIX = "eval."
    TASKS = _ANALYSES

    folds: Annotated[int, between(0, 1000)] = 5
    repeats: Annotated[int, between(1, 1000)] | None = None
    test_rows: Annotated[int, between(100, 10**7), For(*_FITTING)] = 100_000
    test: Source = None
    time: Text = None
    centres: Text = None
    bootstrap: Annotated[int, between(2, 100_000)] | None = None
    thresholds: Annotated[tuple[Share, ...], Meta(max_length=100), "list", For(*_ANALYSES, "calibrate")] = ()
    subgroups: Annotated[Texts, For(*_ANALYSES, "calibrate")] = ()
    simulations: Annotated[int, between(20, 100_000), For("compare")] = 400

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "thresholds", tuple(dict.fromkeys(self.thresholds)))
        if self.folds == 1:
            raise InputError("eval.folds must be 2 or more, or 0 to skip evaluation; got 1.")
        if len(self._named) > 1:
            raise InputError(f"Choose one validation, not {listing(f'eval.{name}' for name in self._named)}.")
        if self._named and self.repeats:
            raise InputError(f"eval.repeats is for random folds, which eval.{self.kind} replaces.")
        if self.kind == "time" and not self.folds:
            raise InputError("eval.time needs eval.folds, the number of periods, to be 2 or more.")
        for name in ("thresholds", "subgroups"):
            if getattr(self, name) and not self.kind:
                raise InputError(f"eval.{name} needs held-out rows, so eval.folds must be 2 or more.")

    @property
    def _named(self) -> list[str]:
        return [name for name in ("test", "time", "centres", "bootstrap") if getattr(self, name) is not None]

    @property
    def kind(self) -> str | None:
        """The validation that was named, or else "folds"; None if there is to be no evaluation."""
        if self._named:
            return self._named[0]
        return "folds" if self.folds else None

    @property
    def aside(self) -> dict[str, str]:
        """The columns that the validation reads, each with its kind."""
        splitting = {getattr(self, kind): kind for kind in self._named if kind in ("time", "centres")}
        return dict.fromkeys(self.subgroups, "subgroups") | splitting


class PlanSettings(Group, frozen=True):
    PREFIX = "plan."
    TASKS = ("plan",)

    prevalence: Share | None = None
    parameters: Annotated[int, between(1, 10**7)] | None = None
    auc: Annotated[float, Meta(gt=0.5, lt=1)] | None = None
    r2: Share | None = None

    def __post_init__(self) -> None:
        if not (self.prevalence and self.parameters) or bool(self.auc) == bool(self.r2):
            raise InputError(
                "task=plan needs plan.prevalence, plan.parameters, and one of plan.auc and plan.r2, as in "
                "task=plan plan.prevalence=0.17 plan.parameters=24 plan.auc=0.89"
            )


class TrackingSettings(OptionGroup, frozen=True):
    PREFIX = "tracking."
    TASKS = _EVERY_TASK

    name: str = "mlflow"
    uri: Text = None
    experiment: Text = None


class ParallelSettings(OptionGroup, frozen=True):
    PREFIX = "parallel."
    TASKS = _EVERY_TASK

    name: str = "local"
    workers: Annotated[int, between(1, 1024)] | None = None
    address: Text = None


DEFAULT_OPTIONS = {"strategy": "map", "data": "imbalanced", "tracking": "mlflow", "parallel": "local"}
# The tasks that may choose their option.
_CHOOSING = {"strategy": ("fit", "experiment"), "data": _READING}
_GROUPS = (
    RunSettings,
    StrategySettings,
    EntrySettings,
    PriorSettings,
    SharedSettings,
    TableSettings,
    BuiltInSettings,
    EvalSettings,
    PlanSettings,
    TrackingSettings,
    ParallelSettings,
)


class Setting(NamedTuple):
    tasks: tuple[str, ...]
    keyword: str
    default: Any
    marks: tuple[Any, ...] = ()


def _every_setting() -> Iterator[tuple[str, Setting]]:
    for group in _GROUPS:
        for (name, hint), default in zip(hints_of(group).items(), group.__struct_defaults__):
            if name == "name":
                key = group.PREFIX.rstrip(".")
                yield key, Setting(_CHOOSING.get(key, group.TASKS), key, DEFAULT_OPTIONS[key])
                continue
            marks = _marks(hint)
            tasks = next((mark.tasks for mark in marks if isinstance(mark, For)), group.TASKS)
            keyword = group.KEYWORDS.get(name, name)
            yield group.PREFIX + name, Setting(tasks, keyword, None if default == () else default, marks)


# By their names on the command line, in the order in which a command gives them.
SETTINGS = dict(_every_setting())


def setting(key: str) -> Setting:
    """One outside the schema is an experiment's factor, or an argument of the user's own class or
    function."""
    group, _, name = key.partition(".")
    tasks = ("experiment",) if group == "factors" else _FITTING
    return SETTINGS.get(key) or Setting(tasks, name, msgspec.NODEFAULT)
