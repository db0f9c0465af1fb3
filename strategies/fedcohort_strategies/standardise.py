"""Each replicate's means and spreads, from sums over its training rows.

It takes three passes. Patients are counted first, so that nothing more is asked about a term that
too few of them hold. Squares are taken about the mean, so that a large value keeps a small spread.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fedcohort_core.arrays import Array, Arrays, unknown
from fedcohort_core.encoding import Scaling
from fedcohort_core.requests import Request
from fedcohort_core.requests.preparation import Adopt, Holders, Squares, Sums
from fedcohort_core.secure_sum import narrow, widen
from fedcohort_core.site import Site
from fedcohort_core.splits import TEST
from fedcohort_strategies.method import Method

# A spread this far below the mean is rounding error.
_CONSTANT = 1e-14


@dataclass(frozen=True)
class Moments:
    """
    common: [replicate, term], whether enough patients hold it.
    present: [replicate, term], whether its features are within the study's max_missing.
    The rest is as in `Scaling`.
    """

    min_cell: int
    quantiles: Array
    step: int = 0
    classes: Array = unknown()
    common: Array = unknown()
    present: Array = unknown()
    mean: Array = unknown()
    factor: Array = unknown()

    @classmethod
    def given(cls, min_cell: int, scaling: Scaling) -> Moments:
        """A saved model's, which the sites need only adopt."""
        used = scaling.factor > 0
        return cls(
            min_cell,
            scaling.quantiles,
            3,
            scaling.classes,
            used,
            used,
            scaling.mean,
            scaling.factor,
        )

    @property
    def kept(self) -> Array:
        return np.logical_and(self.common, self.present)

    @property
    def scaling(self) -> Scaling:
        return Scaling(self.mean, self.factor, self.quantiles, self.classes)


class Standardise(Method[Moments]):
    def ask(self, state: Moments) -> Request | None:
        stage, quantiles = self.stage.name, state.quantiles
        return (
            Holders(stage=stage, quantiles=quantiles),
            Sums(stage=stage, quantiles=quantiles, kept=state.kept),
            Squares(stage=stage, quantiles=quantiles, kept=state.kept, mean=state.mean),
            Adopt(
                stage=stage,
                mean=state.mean,
                factor=state.factor,
                quantiles=quantiles,
                classes=state.classes,
            ),
            None,
        )[state.step]

    def tell(self, state: Moments, answer: Arrays) -> Moments:
        encoding = self.study.encoding
        state = replace(state, step=state.step + 1)
        if "holders" in answer:
            common = self._common(answer["holders"], answer["reference"], state.min_cell)
            present = self._present(answer["observed"], answer["classes"].sum(axis=1))
            return replace(state, classes=answer["classes"], common=common, present=present)
        if "sums" in answer:
            sums = narrow(answer["sums"]) * encoding.unit
            return replace(state, mean=sums / np.maximum(answer["observed"], 1))
        if "squares" in answer:
            squares = np.maximum(narrow(answer["squares"]), 0)
            spread = np.sqrt(squares / state.scaling.rows[:, None])
            spread = np.where(encoding.is_number, spread * encoding.unit, 1)
            varies = state.kept & (spread > _CONSTANT * np.abs(state.mean))
            factor = np.divide(1, spread, where=varies, out=np.zeros_like(spread))
            return replace(state, factor=factor, mean=state.mean * varies)
        return state

    def answer(self, request: Request, site: Site) -> Arrays:
        if isinstance(request, Holders):
            return self._holders(site, request.quantiles)
        if isinstance(request, Adopt):
            site.adopt(Scaling(request.mean, request.factor, request.quantiles, request.classes))
            return {}
        assert isinstance(request, Sums | Squares)
        unit, (observed, sums) = self.study.encoding.unit, np.zeros((2, *request.kept.shape))
        # Adding row by row, not by matrix product, keeps test rows out of even the last bits.
        for replicate, values in _training_terms(site, request.quantiles):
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

    def _holders(self, site: Site, quantiles: Array) -> Arrays:
        rows, reply = site.rows, Holders.reply_shape(self.study, self.stage)
        found = {name: np.zeros(shape) for name, shape in reply.items()}
        for replicate, role in enumerate(site.roles):
            training = role != TEST
            if not replicate or site.shared_terms is None:
                flags = rows.by_patient(self._held(site.terms(replicate, quantiles)))
            counts = flags[rows.by_patient(training)].sum(axis=0)
            found["holders"][replicate], found["reference"][replicate] = np.split(
                counts, [reply["holders"][1]]
            )
            found["classes"][replicate] = np.bincount(
                rows.outcome[training], minlength=reply["classes"][1]
            )
            if found["observed"].size:
                found["observed"][replicate] = (~np.isnan(rows.values))[training].sum(axis=0)
        return found

    def _held(self, terms: Array) -> Array:
        """[row, each term and then each group's reference]."""
        references = [(terms[:, group] == 0).all(axis=1) for group in self.study.encoding.groups]
        # A number that is zero for nearly everyone picks out the others, as a rare level does.
        return np.column_stack([(terms > 0) | (terms < 0), *references])

    def _common(self, holders: Array, reference: Array, min_cell: int) -> Array:
        """A rare level joins the reference, as does the first common one if that is rare."""
        kept: Array = holders >= min_cell
        for terms, own in zip(self.study.encoding.groups, reference.T, strict=True):
            others = own + (holders[:, terms] * ~kept[:, terms]).sum(axis=1)
            (replicates,) = np.nonzero(others < min_cell)
            kept[replicates, terms[kept[:, terms].argmax(axis=1)[replicates]]] = False
        return kept

    def _present(self, observed: Array, rows: Array) -> Array:
        terms = self.study.encoding.made_of
        if not observed.size:
            return np.ones((len(rows), len(terms)), dtype=bool)
        allowed = rows[:, None] - observed <= self.study.preprocessing.max_missing * rows[:, None]
        return np.stack([allowed[:, list(term.features)].all(axis=1) for term in terms], axis=1)


def _training_terms(site: Site, quantiles: Array) -> Iterator[tuple[int, Array]]:
    """Each replicate with copies of its training rows' terms, a run of rows at a time."""
    for rows in [slice(None)] if site.shared_terms is None else site.slabs():
        for replicate, role in enumerate(site.roles[:, rows]):
            yield replicate, site.terms(replicate, quantiles, rows)[role != TEST]
