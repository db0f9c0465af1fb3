"""The requests of the methods that come before any model."""
