"""Each replicate's means and spreads, from sums over its training rows.

Rare terms are found first, so that nothing more is asked about a term that too few patients
hold. Squares are taken about the mean, so that a large value keeps a small spread.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fedcohort_core.arrays import Array, Arrays, unknown
from fedcohort_core.errors import InputError
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method, Releases, as_usual
from fedcohort_core.protocol.request import Request
from fedcohort_core.protocol.secure_sum import narrow, widen
from fedcohort_core.results.results import Results
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST
from fedcohort_core.study.encoding import Scaling
from fedcohort_core.study.study import Study
from fedcohort_strategies.prepare import rare_terms, totals
from fedcohort_strategies.prepare.quantiles import LearntQuantiles
from fedcohort_strategies.prepare.rare_terms import FIRST_FOLD
from fedcohort_strategies.prepare.requests.preparation import (
    References,
    SetScaling,
    Squares,
    Sums,
    TermPatientCounts,
)

# A spread this far below the mean is rounding error.
_CONSTANT = 1e-14
# The exchanges, in order. BUILT_SUMS is for the terms of splines and interactions.
HOLDERS, REFERENCES, SUMS, BUILT_SUMS, SQUARES, ADOPT, DONE = range(7)
# How the reason begins for a term that only the saved model has.
UNTESTED = "in every split"


@dataclass(frozen=True)
class Moments:
    """The terms that each replicate uses, and their means and spreads, as far as they are known.

    common: [replicate, term], whether enough patients hold it.
    present: [replicate, term], whether its features are within the study's max_missing.
    The rest is as in `Scaling`.
    """

    min_cell: int
    quantiles: Array
    step: int = HOLDERS
    classes: Array = unknown()
    common: Array = unknown()
    present: Array = unknown()
    mean: Array = unknown()
    factor: Array = unknown()
    divisible: Array = unknown()
    imputes_built_terms: bool = False

    @property
    def usable(self) -> Array:
        """Whether each term is neither rare nor missing too often, as [replicate, term] flags."""
        return np.logical_and(self.common, self.present)

    @property
    def scaling(self) -> Scaling:
        """The moments in the form that sites and later methods use."""
        return _scaling_of(self)


class Standardise(Method[Moments]):
    """Leaves out the rare terms, finds the others' means and spreads, and tells the sites."""

    kind = "scaling"
    activity = "Standardising features"

    def releases(self) -> Releases:
        releases = as_usual(TermPatientCounts, References, Sums, Squares, SetScaling)
        if self.study.encoding.is_built.any():
            releases[Sums] = 2
        return releases

    def start(self, history: History) -> Moments:
        return Moments(history.min_cell, history.get(LearntQuantiles).values)

    def ask(self, state: Moments) -> Request | None:
        stage = self.stage.name
        quantiles = state.quantiles
        if state.step == HOLDERS:
            return TermPatientCounts(stage=stage, min_cell=state.min_cell, quantiles=quantiles)
        if state.step == REFERENCES:
            return References(
                stage=stage, min_cell=state.min_cell, quantiles=quantiles, common=state.common
            )
        if state.step == SUMS:
            terms = state.usable & ~self.study.encoding.is_built
            return Sums(stage=stage, round=0, quantiles=quantiles, kept=terms, mean=state.mean)
        if state.step == BUILT_SUMS:
            terms = state.usable & self.study.encoding.is_built
            return Sums(stage=stage, round=1, quantiles=quantiles, kept=terms, mean=state.mean)
        if state.step == SQUARES:
            return Squares(stage=stage, quantiles=quantiles, kept=state.usable, mean=state.mean)
        if state.step == ADOPT:
            return SetScaling(
                stage=stage,
                mean=state.mean,
                factor=state.factor,
                quantiles=quantiles,
                classes=state.classes,
                divisible=state.divisible,
                imputes_built_terms=state.imputes_built_terms,
            )
        return None

    def tell(self, state: Moments, answer: Arrays) -> Moments:
        answered_step = state.step
        state = replace(state, step=answered_step + 1)
        if answered_step == HOLDERS:
            return self._with_holders(state, answer)
        if answered_step == REFERENCES:
            return self._with_references(state, answer)
        if answered_step in (SUMS, BUILT_SUMS):
            return self._with_means(state, answer)
        if answered_step == SQUARES:
            return self._with_spreads(state, answer)
        return state

    def answer(self, request: Request, site: Site) -> Arrays:
        if isinstance(request, TermPatientCounts):
            return self._holders(request, site)
        if isinstance(request, References):
            return self._references(request, site)
        if isinstance(request, Sums | Squares):
            return self._sums(request, site)
        assert isinstance(request, SetScaling)
        site.adopt(_scaling_of(request))
        return {}

    def check(self, state: Moments) -> None:
        if state.step == DONE and not state.factor[0].any():
            raise InputError(
                f"No feature is left: each is constant, missing too often, or held by fewer than "
                f"{state.min_cell} training patients."
            )

    def conclude(self, state: Moments, history: History) -> None:
        history.scaling = state.scaling

    def publish(self, state: Moments, history: History, results: Results) -> None:
        results.training_rows = totals.training_rows(self.study, results, state.scaling.rows[0])
        results.omitted_terms = _reasons_for_omission(self.study, state)
        results.quantiles = published_quantiles(self.study, state.quantiles[0])

    def _with_holders(self, state: Moments, answer: Arrays) -> Moments:
        encoding = self.study.encoding
        has_enough = answer["holders"] > 0
        has_references = bool(encoding.groups or encoding.nested)
        return replace(
            state,
            step=REFERENCES if has_references else SUMS,
            classes=answer["classes"],
            common=has_enough[:, :FIRST_FOLD].all(axis=1),
            divisible=has_enough[:, FIRST_FOLD:].all(axis=1),
            present=self._present(answer["observed"], answer["classes"].sum(axis=1)),
        )

    def _with_references(self, state: Moments, answer: Arrays) -> Moments:
        encoding = self.study.encoding
        is_sound = answer["references"] > 0
        # A term may well equal the sum of its products, as a product of two numbers does.
        is_sound[..., len(encoding.groups) :] |= answer["occupied"] <= 0
        common, divisible = rare_terms.merged(encoding, state.common, is_sound)
        return replace(state, common=common, divisible=state.divisible & divisible)

    def _with_means(self, state: Moments, answer: Arrays) -> Moments:
        encoding = self.study.encoding
        sums = narrow(answer["sums"]) * encoding.unit
        mean = sums / np.maximum(answer["observed"], 1)
        if state.mean.size:
            return replace(state, mean=state.mean + mean)
        return replace(state, mean=mean, step=BUILT_SUMS if encoding.is_built.any() else SQUARES)

    def _with_spreads(self, state: Moments, answer: Arrays) -> Moments:
        encoding = self.study.encoding
        squares = np.maximum(narrow(answer["squares"]), 0)
        spread = np.sqrt(squares / state.scaling.rows[:, None])
        spread = np.where(encoding.is_number, spread * encoding.unit, 1)
        varies = state.usable & (spread > _CONSTANT * np.abs(state.mean))
        factor = np.divide(1, spread, where=varies, out=np.zeros_like(spread))
        return replace(state, factor=factor, mean=state.mean * varies)

    def _holders(self, request: TermPatientCounts, site: Site) -> Arrays:
        rows = site.rows
        classes = len(self.study.outcome.groups)
        shapes = request.reply_shape(self.study, self.stage)
        counts = {name: np.zeros(shape) for name, shape in shapes.items()}
        for replicate, roles in enumerate(site.roles):
            is_training = roles != TEST
            if replicate == 0 or site.shared_terms is None:
                holds = rare_terms.holds(site.terms(replicate, request.quantiles))
                flags = rows.by_patient(holds).astype(np.float32)
            counts["holders"][replicate] = rare_terms.count_patients(site, replicate, flags)
            counts["classes"][replicate] = np.bincount(rows.outcome[is_training], minlength=classes)
            if counts["observed"].size:
                counts["observed"][replicate] = (~np.isnan(rows.values))[is_training].sum(axis=0)
        fewest = rare_terms.fewest(self.study, request.min_cell)[..., None]
        blinding = site.blinding(*request.exchange)
        return counts | {"holders": blinding.at_least(counts["holders"] * (fewest > 0), fewest)}

    def _references(self, request: References, site: Site) -> Arrays:
        encoding = self.study.encoding
        counts = []
        for replicate, common in enumerate(request.common):
            is_as_before = replicate > 0 and (common == request.common[replicate - 1]).all()
            if site.shared_terms is None or not is_as_before:
                terms = site.terms(replicate, request.quantiles)
                references = rare_terms.references(encoding, terms, common)
                flags = site.rows.by_patient(references).astype(np.float32)
            counts.append(rare_terms.count_patients(site, replicate, flags))
        fewest = rare_terms.fewest(self.study, request.min_cell)[..., None]
        patients = np.array(counts) * (fewest > 0)
        blinding = site.blinding(*request.exchange)
        return {
            "references": blinding.at_least(patients, fewest),
            "occupied": blinding.at_least(patients[..., len(encoding.groups) :], 1),
        }

    def _sums(self, request: Sums | Squares, site: Site) -> Arrays:
        unit = self.study.encoding.unit
        observed = np.zeros(request.kept.shape)
        sums = np.zeros(request.kept.shape)
        # Adding row by row, not by matrix product, keeps test rows out of even the last bits.
        for replicate, values in _training_terms(site, request.quantiles, request.mean):
            missing = np.isnan(values)
            if isinstance(request, Squares):
                values -= request.mean[replicate]
            values /= unit
            np.copyto(values, 0.0, where=missing)
            observed[replicate] += len(values) - missing.sum(axis=0)
            sums[replicate] += (values if isinstance(request, Sums) else values**2).sum(axis=0)
        if isinstance(request, Sums):
            return {"observed": observed * request.kept, "sums": widen(sums * request.kept)}
        return {"squares": widen(sums * request.kept * self.study.encoding.is_number)}

    def _present(self, observed: Array, rows: Array) -> Array:
        terms = self.study.encoding.made_of
        if not observed.size:
            return np.ones((len(rows), len(terms)), dtype=bool)
        missing = rows[:, None] - observed
        is_allowed = missing <= self.study.preprocessing.max_missing * rows[:, None]
        return np.stack([is_allowed[:, list(term.features)].all(axis=1) for term in terms], axis=1)


def _scaling_of(source: Moments | SetScaling) -> Scaling:
    return Scaling(
        mean=source.mean,
        factor=source.factor,
        quantiles=source.quantiles,
        classes=source.classes,
        divisible=source.divisible,
        imputes_built_terms=source.imputes_built_terms,
    )


def _training_terms(site: Site, quantiles: Array, mean: Array) -> Iterator[tuple[int, Array]]:
    """Each replicate with copies of its training rows' terms, a run of rows at a time."""
    for rows in [slice(None)] if site.shared_terms is None else site.slabs():
        for replicate, role in enumerate(site.roles[:, rows]):
            fill = mean[replicate] if mean.size else None
            yield replicate, site.terms(replicate, quantiles, rows, fill)[role != TEST]


def published_quantiles(study: Study, quantiles: Array) -> dict[str, dict[str, float]]:
    """The saved model's cut points, knots and outlier limits, by feature and percentile."""
    by_feature: dict[str, dict[str, float]] = {}
    columns = list(study.features)
    for (feature, probability), value in zip(study.encoding.targets, quantiles, strict=True):
        by_feature.setdefault(columns[feature], {})[f"{100 * probability:.4g}"] = float(value)
    return by_feature


def _reasons_for_omission(study: Study, moments: Moments) -> dict[str, str]:
    """Why each term is left out of the saved model, or of some splits, by the term's name."""
    rare = f"fewer than {moments.min_cell} training patients"
    reasons = {}
    for index, term in enumerate(study.encoding.made_of):
        is_used = moments.factor[:, index] > 0
        is_in_saved_model = is_used[0]
        if is_used.all() or not (term.features or is_in_saved_model):
            continue
        replicate = np.argmin(is_used)
        if not moments.present[replicate, index]:
            reason = f"it is missing in over {study.preprocessing.max_missing:.0%} of training rows"
        elif moments.common[replicate, index]:
            reason = "it is constant"
        elif is_in_saved_model:
            reason = "too few patients have it to stay hidden when the splits are compared"
        elif term.bound is not None:
            reason = f"{rare} have a value other than 0"
        else:
            reason = f"{rare} have this level, or the reference level, so the two are merged"
        if is_in_saved_model and is_used[study.tested].any():
            reason = f"in some splits only, where {reason}"
        elif is_in_saved_model:
            reason = f"{UNTESTED}, where {reason}. The saved model has it, but no result tests it"
        reasons[term.name] = reason
    return reasons
