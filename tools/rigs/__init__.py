"""What the tests and the other tools run against."""
