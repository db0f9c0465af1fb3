"""What a site keeps between messages and between runs."""
