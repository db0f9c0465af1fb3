"""The methods that count, describe and standardise the patients, before any model."""
