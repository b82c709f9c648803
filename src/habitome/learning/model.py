"""A fitted model as plain numbers: a score from each set of predictors, and risks from those scores."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd
from scipy.special import expit

from habitome.arrays import Floats
from habitome.evaluation import Endpoint
from habitome.formats import Entry, Json
from habitome.learning.encoding import Encoding, Term
from habitome.learning.linear import Linear
from habitome.learning.predictors import CLINICAL

FORMAT = 2
_COEFFICIENT_COLUMNS = ["model", "term", "coefficient", "centre", "scale", "fill", "penalty"]


@dataclass(frozen=True, eq=False)
class Score:
    """What a `learner` made of one set of predictors, at the `settings` that tuning chose."""

    encoding: Encoding
    scorer: Linear
    learner: str
    settings: Mapping[str, float]

    def of(self, table: pd.DataFrame) -> Floats:
        return self.scorer.scores(self.encoding.apply(table))

    def to_json(self) -> dict[str, object]:
        how = {"learner": self.learner, "settings": dict(self.settings)}
        return how | self.encoding.to_json() | {"scorer": self.scorer.to_json()}

    @classmethod
    def from_json(cls, stored: Entry) -> "Score":
        encoding = Encoding.from_json(stored)
        scorer = Linear.from_json(stored["scorer"], len(encoding.terms))
        settings = {name: value.number() for name, value in stored["settings"].items()}
        return cls(encoding, scorer, stored["learner"].text(), settings)


@dataclass(frozen=True)
class Risk:
    """The log odds are the `intercept` plus each named score times its weight."""

    intercept: float
    weights: Mapping[str, float]

    def of(self, scores: Mapping[str, Floats]) -> Floats:
        risks: Floats = expit(self.intercept + sum(weight * scores[name] for name, weight in self.weights.items()))
        return risks

    @classmethod
    def from_json(cls, stored: Entry, scores: Mapping[str, Score]) -> "Risk":
        weights = {name: weight.number() for name, weight in stored["weights"].items()}
        stored["weights"].require(bool(weights) and weights.keys() <= scores.keys(), "weights of the stored scores")
        return cls(stored["intercept"].number(), weights)


@dataclass(frozen=True, eq=False)
class Model:
    """Everything that one fit learnt. Each of the `risks` is a model that the report judges."""

    endpoint: Endpoint
    scores: Mapping[str, Score]
    risks: Mapping[str, Risk]

    @property
    def terms(self) -> list[Term]:
        return list(dict.fromkeys(term for score in self.scores.values() for term in score.encoding.terms))

    @property
    def clinical_columns(self) -> list[str]:
        """The clinical variables that the models use."""
        return self.scores[CLINICAL].encoding.columns if CLINICAL in self.scores else []

    def columns(self, model: str) -> list[str]:
        """The predictors that one of the `risks` needs."""
        used = (self.scores[name].encoding.columns for name in self.risks[model].weights)
        return list(dict.fromkeys(column for columns in used for column in columns))

    def predict(self, predictors: pd.DataFrame) -> pd.DataFrame:
        """Each patient's risk under each model whose columns are at hand."""
        at_hand = set(predictors.columns)
        scores = {
            name: score.of(predictors) for name, score in self.scores.items() if at_hand >= set(score.encoding.columns)
        }
        risks = {name: risk.of(scores) for name, risk in self.risks.items() if risk.weights.keys() <= scores.keys()}
        return pd.DataFrame(risks, index=predictors.index)

    @property
    def event_column(self) -> dict[str, str]:
        """For tables of risks: what they are risks of, where the outcome's name alone would mislead."""
        return {} if self.endpoint.event is None else {"risk_of": str(self.endpoint)}

    @property
    def coefficients(self) -> pd.DataFrame:
        """A row for each model's intercept and terms. A coefficient is the log odds ratio for one `scale`."""
        rows = [{"model": name, **row} for name, risk in self.risks.items() for row in self._formula(risk)]
        return pd.DataFrame(rows, columns=_COEFFICIENT_COLUMNS).assign(**self.event_column)

    def _formula(self, risk: Risk) -> Iterator[dict[str, object]]:
        first = self.scores[next(iter(risk.weights))]
        yield {"term": "intercept", "coefficient": risk.intercept, "penalty": first.settings.get("penalty")}
        for name, weight in risk.weights.items():
            encoding, scorer = self.scores[name].encoding, self.scores[name].scorer
            for place, term in enumerate(encoding.terms):
                yield {
                    "term": term.name,
                    "coefficient": weight * scorer.coefficients[place],
                    "centre": encoding.centre[place],
                    "scale": encoding.scale[place],
                    "fill": encoding.fill[place],
                }

    def to_json(self) -> dict[str, object]:
        return {
            "format_version": FORMAT,
            "outcome": self.endpoint.name,
            "event": self.endpoint.event,
            "risks": {name: asdict(risk) for name, risk in self.risks.items()},
            "scores": {name: score.to_json() for name, score in self.scores.items()},
        }

    @staticmethod
    def from_json(stored: Entry) -> "Model":
        endpoint = Endpoint(stored["outcome"].text(), stored["event"].unless_null(Entry.text))
        scores = {name: Score.from_json(score) for name, score in stored["scores"].items()}
        risks = {name: Risk.from_json(risk, scores) for name, risk in stored["risks"].items()}
        stored["risks"].require(bool(risks), "one or more models")
        return Model(endpoint, scores, risks)


def part_scores_from_risks(old: Json) -> Json:
    """Format 1 to 2. Each model was one ridge regression, whose terms held their coefficients."""
    scores: dict[str, Any] = {}
    risks = {}
    for name, model in old["risks"].items():
        scores[name] = {
            "learner": "ridge",
            "settings": {"penalty": model["penalty"]},
            "terms": [term | {"unit": None} for term in model["terms"]],
            "scorer": {"kind": "linear", "coefficients": [term["coefficient"] for term in model["terms"]]},
        }
        risks[name] = {"intercept": model["intercept"], "weights": {name: 1}}
    return old | {"event": None, "scores": scores, "risks": risks}
