"""The two parties' halves of training a joint network."""
