"""What comes before the first trial."""
