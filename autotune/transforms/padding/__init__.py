"""Proving from the graph that padding cannot reach an output. Start reading at `proof.py`."""
