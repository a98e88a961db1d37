"""The worker process and its client, paired timing, and statistics."""
