"""From the best trials to a published result."""
