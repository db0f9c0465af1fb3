"""Notes that say which run, which threshold and which sites a part of the report rests on."""

from typing import Any

from fedcohort_core.results.wording import Results, listed
from fedcohort_core.study.study import Study


def run(results: Results, folder: str | None) -> str:
    """Results from before runs were dated have only their folder's name."""
    facts, words = results.get("run", {}), []
    if folder:
        words.append(f'Run "{folder}"')
    if facts.get("id"):
        words.append(f"run {facts['id']} in the sites' audit logs")
    if facts.get("date"):
        words.append(f"finished on {facts['date']} (UTC)")
    sentence = ", ".join(words)
    return sentence and f"{sentence[0].upper()}{sentence[1:]}."


def thresholds(study: Study, results: Results) -> str:
    """Each class's threshold, such as '0.25 for the class "positive"'; or "" if none is known."""
    classes = list(study.outcome.groups)[-study.outcome.outputs :]
    risks = {name: f"{risk:.10g}" for name, risk in results.get("thresholds", {}).items()}
    if not risks and study.validation.threshold != "prevalence":
        risks = dict.fromkeys(classes, f"{study.validation.threshold:.10g}")
    return listed((f'{risk} for the class "{name}"' for name, risk in risks.items()), 20)


def flagging(study: Study, results: Results) -> str:
    if results["format"] == 1 and study.validation.threshold == "prevalence":
        return "Each arm flags a patient from the prevalence in its own training rows."
    if risks := thresholds(study, results):
        return f"Every arm flags a patient from a risk of {risks}."
    return "A patient is flagged from a risk equal to the class's share of the training rows."


def within(study: Study, results: Results, model: dict[str, Any]) -> str:
    """Which sites the mean within sites covers."""
    federated = model["metrics"]["federated"]
    if not federated["within"]["auroc"]:
        return ""
    withheld = [name for name, site in federated["sites"].items() if not site["auroc"]]
    sentence = "The mean within sites weights each site by its test rows."
    if study.privacy and withheld:
        return f"{sentence} It covers only the sites shown, so prefer the result on all rows."
    if left_out := results.get("sites_left_out_of_all"):
        return f"{sentence} It leaves out {listed(left_out, 12)}."
    if withheld and results["format"] > 1:
        return f"{sentence} It includes the withheld sites, except where they have no value."
    return sentence
