"""Choosing among several targets: a study for each, and their winners against one baseline."""
