"""Turns raw records into a cohort, on DuckDB. Nothing here leaves the site."""
