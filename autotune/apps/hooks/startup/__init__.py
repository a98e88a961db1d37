"""The folder that goes on a program's PYTHONPATH."""
