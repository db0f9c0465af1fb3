"""The strategies that have a private form."""
