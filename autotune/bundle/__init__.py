"""The bundle: writing it, checking it and replaying it."""
