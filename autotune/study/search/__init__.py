"""Proposing and running trials."""
