"""What every family of operators builds with."""
