"""Reading a study."""

from fedcohort_core.study.study import Study


def study_from_toml(text: str, source: str) -> Study:
    return Study.from_toml(text, source)
