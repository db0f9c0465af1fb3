"""Exact penalised regression from summed gradients, with its standard errors."""
