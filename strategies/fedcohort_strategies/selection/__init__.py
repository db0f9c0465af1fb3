"""Choosing a model's features inside each split."""
