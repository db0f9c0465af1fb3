"""Logistic regression, with two classes or more."""
