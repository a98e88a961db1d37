"""Checking and timing candidates on the target."""
