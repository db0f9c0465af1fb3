"""Drafts a study from a table, for `fedcohort init`."""
