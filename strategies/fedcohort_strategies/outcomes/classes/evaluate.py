"""One arm's or subgroup's metrics on the test rows: for all together, within sites, and by site.

Scores stay at the site, and every total is over all repeats together. The AUROC of all rows is an
inner product of two fine histograms: the positives in each bin, and the negatives below it. Both
are padded, so the coordinator reads the product and no bin. The curves come from `risk_bins`.

A count of predictions is sent only if it rests on enough patients, and so does what is left of it
when the sites' or the subgroups' counts are subtracted.
"""

from dataclasses import replace

import numpy as np

from fedcohort_core.arrays import Array, Arrays, prefixed, under
from fedcohort_core.disclosure import resting_on
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method, Releases, as_usual
from fedcohort_core.protocol.request import Request
from fedcohort_core.results.results import Results, StewardResults
from fedcohort_core.site.blinding import Blinding, inner_product
from fedcohort_core.site.site import Site
from fedcohort_core.study.study import Study
from fedcohort_strategies.outcomes import arms
from fedcohort_strategies.outcomes.arms import Score
from fedcohort_strategies.outcomes.classes import (
    by_site,
    calibration,
    metrics,
    publishing,
    requests,
    risk_bins,
    scores,
)
from fedcohort_strategies.outcomes.classes.assessment import (
    COUNTED,
    Assessment,
    Step,
    allowed_within,
    average_precision,
    with_families,
    with_within,
    without_counts,
)
from fedcohort_strategies.outcomes.classes.metrics import METRICS, TALLIES, Family
from fedcohort_strategies.outcomes.classes.problems import UNUSUAL, location
from fedcohort_strategies.outcomes.classes.scores import TestRows
from fedcohort_strategies.prepare.coverage import Coverage, covered_subgroups, partitions


class Evaluate(Method[Assessment]):
    """Tests one arm of a model: on all test rows, within sites, and at each site."""

    kind = "evaluation"
    activity = "Testing {model} ({arm})"

    def releases(self) -> Releases:
        return {
            Score: arms.count_score_requests(self.study, self.stage),
            **as_usual(requests.SoundCounts, requests.Cells),
            **as_usual(requests.Tally, requests.Pairs, requests.Calibrate),
            **as_usual(requests.RiskRanges, requests.RiskBins),
            **as_usual(requests.Within, requests.SiteResults),
        }

    def start(self, history: History) -> Assessment:
        coverage = history.get(Coverage)
        tested = coverage.present[-self.study.outcome.outputs :]
        thresholds = scores.shared_thresholds(self.study, history.scaling)
        return Assessment(
            min_cell=coverage.min_cell,
            covered=coverage.covered,
            tested=tested,
            thresholds=thresholds,
            weights=self._weights_to_send(history),
        )

    def _weights_to_send(self, history: History) -> Array:
        """The arm's weights, or an empty array if the sites have them or make them themselves."""
        if self.stage.arm == "federated" and self.stage.subgroup is None:
            return history.parameters(self.stage.model)
        if self.stage.arm == "pooled" and history.pooled:
            return np.asarray(history.pooled(self.stage.model))
        return np.empty(0)

    def ask(self, state: Assessment) -> Request | None:
        stage = self.stage.name
        is_subgroup = self.stage.subgroup is not None
        match state.step:
            case Step.SCORE:
                return arms.score_request(self.study, self.stage, state.round, state.weights)
            case Step.SOUND:
                return requests.SoundCounts(stage=stage)
            case Step.CELLS:
                return requests.Cells(stage=stage, min_cell=state.min_cell)
            case Step.TALLY:
                return requests.Tally(stage=stage, families=state.families)
            case Step.PAIRS:
                centre, spread = location(state.totals)
                return requests.Pairs(stage=stage, centre=centre, spread=spread)
            case Step.RANGES:
                return requests.RiskRanges(stage=stage, min_cell=state.min_cell, grid=state.grid)
            case Step.BINS:
                return requests.RiskBins(stage=stage, cuts=state.cuts)
            case Step.CALIBRATE:
                centre, spread = location(state.totals)
                return requests.Calibrate(
                    stage=stage, round=state.round, centre=centre, spread=spread, line=state.line
                )
            case Step.WITHIN if not is_subgroup:
                return requests.Within(stage=stage, allowed=allowed_within(state))
            case Step.SITES if not is_subgroup:
                allowed = metrics.of_families(METRICS, state.site_families)
                return requests.SiteResults(stage=stage, allowed=allowed)
        return None

    def tell(self, state: Assessment, answer: Arrays) -> Assessment:
        onward = replace(state, step=state.step + 1, round=0)
        match state.step:
            case Step.SCORE:
                if state.round + 1 < arms.count_score_requests(self.study, self.stage):
                    return replace(state, round=state.round + 1)
                return replace(onward, weights=np.empty(0))
            case Step.SOUND:
                hiding = np.zeros(len(Family), dtype=int)
                hiding[COUNTED] = (answer["sound"][state.covered] == 0).sum(axis=0)
                return replace(onward, hiding=hiding)
            case Step.CELLS:
                return with_families(onward, answer)
            case Step.TALLY:
                rows, patients = answer["sizes"]
                tallies = np.stack([answer[name] for name in TALLIES])
                line = calibration.initial(answer)
                return replace(onward, tallies=tallies, line=line, rows_a_patient=rows / patients)
            case Step.PAIRS:
                return self._with_pairs(onward, answer)
            case Step.RANGES:
                return replace(onward, cuts=risk_bins.cuts(state.grid, answer["halves"] > 0))
            case Step.BINS:
                return replace(onward, bins=answer["bins"])
            case Step.CALIBRATE:
                return self._with_line(state, answer["derivatives"])
            case Step.WITHIN:
                return with_within(onward, by_site.within(answer))
        return replace(onward, sites=by_site.sites(answer))

    def _with_pairs(self, state: Assessment, answer: Arrays) -> Assessment:
        all_pairs = inner_product(under("all", answer))
        # The ordered pairs were counted twice, so that a tie could count once.
        ordered_pairs = inner_product(answer) / 2
        pairs = np.stack([all_pairs, ordered_pairs]) / len(self.stage.replicates)
        state = replace(state, pairs=pairs)
        if not state.families[Family.SCORES]:
            return self._summarised(state, derivatives=np.zeros((len(state.line), 7)))
        has_curves = self.stage.subgroup is None
        return state if has_curves else replace(state, step=Step.CALIBRATE)

    def _with_line(self, state: Assessment, derivatives: Array) -> Assessment:
        line = calibration.moved(state.line, derivatives)
        state = replace(state, round=state.round + 1, line=line)
        is_done = state.round == requests.Calibrate.times or calibration.settled(derivatives)
        return self._summarised(state, derivatives) if is_done else state

    def _summarised(self, state: Assessment, derivatives: Array) -> Assessment:
        """Work out the metrics on all test rows, given the calibration line's last derivatives."""
        all_pairs, ordered_pairs = state.pairs
        totals = state.totals | {"pairs": all_pairs, "ordered_pairs": ordered_pairs}
        _, spread = location(totals)
        totals |= calibration.results(state.line, derivatives, spread)
        totals["precision_sum"] = average_precision(state) * totals["positives"]
        splits = len(self.stage.replicates)
        overall = metrics.summarise(self.study, METRICS, totals, state.rows_a_patient, splits)
        overall[:, ~metrics.of_families(METRICS, state.families)] = np.nan
        if not state.families[Family.SCORES]:
            overall = without_counts(overall)
        return replace(state, step=Step.WITHIN, round=0, overall=overall)

    def answer(self, request: Request, site: Site) -> Arrays:
        if isinstance(request, Score):
            arms.score(site, self.stage, request.round, request.weights)
            return {}
        rows = TestRows.of(site, self.stage)
        blinding = site.blinding(*request.exchange)
        if isinstance(request, requests.Within | requests.SiteResults):
            return by_site.answer(request, site, rows, METRICS, rows.summary())
        if isinstance(request, requests.SoundCounts):
            return resting_on(site.min_cell, sound=rows.sound[COUNTED])
        if isinstance(request, requests.Cells):
            cells = self._count_cells(site, rows) * rows.in_totals
            return {
                "enough": blinding.at_least(cells, request.min_cell),
                "occupied": blinding.at_least(cells[:, UNUSUAL], 1),
            }
        if isinstance(request, requests.Pairs):
            return _padded_pairs(request, rows, requests.rank_bins(self.stage), blinding)
        if isinstance(request, requests.RiskRanges):
            patients = risk_bins.count_halves(rows.splits.joined, request.grid) * rows.in_totals
            return {"halves": blinding.at_least(patients, request.min_cell)}
        return {name: sums * rows.in_totals for name, sums in _plain_sums(request, rows).items()}

    def conclude(self, state: Assessment, history: History) -> None:
        if self.stage.arm == "federated":
            history.put(state, self.stage.model)

    def publish(self, state: Assessment, history: History, results: Results) -> None:
        # Imported here because `check` has no use for SciPy.
        from fedcohort_strategies.outcomes.classes import heterogeneity

        arm = self.stage.arm
        model = results.model(self.stage.model)
        scopes = publishing.by_site(METRICS, state.within, state.sites, history.sites)
        scopes.all = metrics.estimates(METRICS, state.overall)
        model.metrics[arm] = scopes
        model.curves[arm] = publishing.curves(self.study, state.cuts, state.bins)
        model.heterogeneity[arm] = heterogeneity.across_sites(state.sites)
        if arm == "federated":
            results.thresholds = publishing.thresholds(self.study, state.thresholds)
            prevalence = None if history.saved else history.scaling.prevalence[0]
            model.cautions += publishing.cautions(scopes, prevalence)
            model.subgroups = {}
            model.learning = None

    def keep_at_site(self, site: Site, results: StewardResults) -> None:
        scores.keep_arm_at_site(site, self.stage, results)

    def _count_cells(self, site: Site, rows: TestRows) -> Array:
        """Count the patients in each cell, for each of the groups that `Cells` describes."""
        cells = [rows.cells, *(rows.cells * ~rows.sound[family] for family in COUNTED)]
        if self.stage.arm == "federated" and self.study.subgroups:
            for members in covered_subgroups(site):
                cells.append(rows.count_cells(rows.splits_among(members)))
        return np.array(cells)


class EvaluateSubgroup(Evaluate):
    """Tests the federated arm in one subgroup, on all sites' rows together."""

    kind = "subgroup"
    activity = "Testing {model} in subgroups"

    def __init__(self, study: Study, model: str, subgroup: int) -> None:
        super().__init__(study, model, study.tested)
        self.stage = replace(self.stage, subgroup=subgroup)
        self._subgroup = subgroup

    def releases(self) -> Releases:
        return as_usual(requests.Tally, requests.Pairs, requests.Calibrate)

    def start(self, history: History) -> Assessment:
        state = super().start(history)
        coverage = history.get(Coverage)
        if not coverage.shown_subgroups[self._subgroup]:
            return replace(state, step=Step.DONE)
        if coverage.ranking_only[self._subgroup]:
            families = np.arange(len(Family)) == Family.RANKING
            return replace(state, step=Step.TALLY, families=families)
        # Subtraction would give away one that is withheld, so a partition shows all or none.
        partition = self.study.subgroups[self._subgroup].partition
        subgroups = (partitions(self.study) == partition) & coverage.shown_subgroups
        remainder = coverage.has_remainder & (np.arange(len(coverage.has_remainder)) == partition)
        group_families = history.get(Assessment, self.stage.model).group_families
        families = group_families[np.concatenate([subgroups, remainder])].all(axis=0)
        return replace(state, step=Step.TALLY, families=families)

    def conclude(self, state: Assessment, history: History) -> None:
        """No later method needs a subgroup's results."""

    def publish(self, state: Assessment, history: History, results: Results) -> None:
        name = self.study.subgroups[self._subgroup].name
        results.model(self.stage.model).subgroups[name] = metrics.estimates(METRICS, state.overall)

    def keep_at_site(self, site: Site, results: StewardResults) -> None:
        """A site has no results of its own by subgroup."""


def _padded_pairs(request: requests.Pairs, rows: TestRows, bins: int, blinding: Blinding) -> Arrays:
    """The site's part of two inner products: the pairs in the right order, and all pairs."""
    outputs = len(request.centre)
    counts = np.zeros((outputs, len(rows.splits), 2, bins), dtype=int)
    if rows.in_totals:
        for output, split in np.ndindex(counts.shape[:2]):
            scored = rows.splits.problems[split][output]
            # Bins are narrowest about the centre, and reach any score.
            distance = scored.scores - request.centre[output]
            position = (1 + distance / (np.abs(distance) + 2 * request.spread[output])) / 2
            cell = scored.truth * bins + np.minimum(np.floor(position * bins), bins - 1)
            counts[output, split].flat = np.bincount(cell.astype(int), minlength=2 * bins)
    negatives = counts[:, :, 0]
    positives = counts[:, :, 1]
    twice_below = 2 * negatives.cumsum(axis=-1) - negatives
    ordered = blinding.factors(positives.reshape(outputs, -1), twice_below.reshape(outputs, -1))
    all_pairs = blinding.factors(positives.sum(axis=-1), negatives.sum(axis=-1))
    return ordered | prefixed("all", all_pairs)


def _plain_sums(request: Request, rows: TestRows) -> Arrays:
    if isinstance(request, requests.Tally):
        tallies = rows.splits.tallies
        allowed = {
            name: tallies[name] * request.families[family] for name, family in TALLIES.items()
        }
        return allowed | {"sizes": np.array(rows.sizes)}
    if isinstance(request, requests.RiskBins):
        return {"bins": risk_bins.totals(rows.splits.joined, request.cuts)}
    assert isinstance(request, requests.Calibrate)
    return {"derivatives": rows.splits.derivatives(request.centre, request.spread, request.line)}
