"""A model's results on an outcome of classes, read out in plain sentences."""

from collections.abc import Iterator

from fedcohort_core.results.results import Estimate, ModelResults
from fedcohort_core.results.wording import estimate, plural

# Few clinical models reach this AUROC honestly. A wide interval, as noise gives, is no evidence.
_LEAKY_AUROC = 0.97
_LEAKY_LOWER_END = 0.9
_FEWEST_SITES_TO_PREDICT = 5


def auroc(area: Estimate) -> str:
    """An AUROC with its interval, to two decimals."""
    return f"{area.mean:.2f} (95% interval {area.low:.2f} to {area.high:.2f})"


def verdict(gain: Estimate) -> str:
    """What a gain says of joining, as the verb of a sentence."""
    if gain.low <= 0 <= gain.high:
        return "made no clear difference"
    return "helped" if gain.mean > 0 else "did not help"


def joining(model: ModelResults) -> str:
    """Whether the shared model beats each site's own."""
    if not model.gain:
        return "No site trained a model alone, so this run cannot say whether joining helped."
    if not (gain := model.gain.within["auroc"]):
        return "The sites have too few test patients to say whether joining helped."
    sentence = f"Joining {verdict(gain)}: against each site's own model the AUROC changed by "
    sentence += estimate(gain, "+")
    shown = [site_gain for site in model.gain.sites.values() if (site_gain := site["auroc"])]
    if not shown:
        return f"{sentence}."
    better = sum(site_gain.mean > 0 for site_gain in shown)
    return f"{sentence}, and was higher at {better} of the {plural(len(shown), 'site')} shown."


def calibration(model: ModelResults) -> str:
    """Whether a model that was trained elsewhere expects as many events as there are."""
    if not (ratio := model.metrics["federated"].all["observed_expected"]):
        return "Its calibration cannot be shown."
    return f"Without retraining, there were {estimate(ratio)} times as many events as predicted."


def elsewhere(model: ModelResults) -> str:
    """What to expect of the model at a new site."""
    spread = model.heterogeneity.get("left_out", model.heterogeneity["federated"])
    area = spread["auroc"]
    ratio = spread["observed_expected"]
    if not (area and ratio):
        return "Too few sites have results to say how it would do at a new one."
    sites = len(model.metrics["federated"].sites)
    if area.sites < _FEWEST_SITES_TO_PREDICT:
        across = "sites" if area.sites == sites else f"{area.sites} of the {sites} sites"
        return (
            f"Its AUROC runs from {area.smallest:.2f} to {area.largest:.2f} across {across}, "
            f"and {area.sites} sites are too few to say how it would do elsewhere."
        )
    where = "At a new site"
    if (shown := min(area.sites, ratio.sites)) < sites:
        where += f" like the {shown} of the {sites} sites that have results"
    return (
        f"{where}, expect an AUROC of {area.low:.2f} to {area.high:.2f}, and "
        f"{ratio.low:.2f} to {ratio.high:.2f} times as many events as it predicts."
    )


def leakage(model: ModelResults) -> Iterator[str]:
    """A warning, if the AUROC is so high that a feature probably gives the outcome away."""
    federated = model.metrics["federated"]
    for area in (federated.within["auroc"], federated.all["auroc"]):
        if area and area.mean >= _LEAKY_AUROC and area.low >= _LEAKY_LOWER_END:
            yield (
                f"An AUROC of {area.mean:.3f} suggests leakage. Check that no feature is part "
                "of the outcome or recorded after it, and that id names the patient."
            )
            return


def miscalibration(model: ModelResults) -> Iterator[str]:
    """The ways in which its risks are clearly off: on all rows, or from site to site."""
    slope = model.metrics["federated"].all["calibration_slope"]
    if slope and (slope.high < 1 or slope.low > 1) and abs(slope.mean - 1) > 0.1:
        side = "extreme" if slope.mean < 1 else "timid"
        yield f"The calibration slope is {slope.mean:.2f}, so its risks are too {side}."
    ratio = model.heterogeneity.get("federated", {}).get("observed_expected")
    if ratio and ratio.tau > 0.1:
        yield (
            f"Observed over expected runs from {ratio.smallest:.2f} to {ratio.largest:.2f} "
            "across sites. Recalibrate it at a site before it is used there."
        )
