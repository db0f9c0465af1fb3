"""Encrypted products, private set intersection, and sealed letters."""
