"""The exit gate: whom a site answers, what it may send, and how that is protected."""
