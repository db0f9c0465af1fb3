"""Validating a saved model at other sites, with no training: every row is a test row."""
