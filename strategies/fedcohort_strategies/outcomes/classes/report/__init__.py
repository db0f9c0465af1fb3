"""What the report and the terminal say of how well classes were predicted."""
