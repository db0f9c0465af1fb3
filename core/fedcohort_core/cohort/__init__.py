"""Defines a cohort as the study file declares it, and holds the presets written in that form."""
