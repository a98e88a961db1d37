"""The commands that run no study."""
