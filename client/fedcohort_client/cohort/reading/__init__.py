"""Reads raw records, in any layout, into typed tables."""
