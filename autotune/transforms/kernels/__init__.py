"""Other ways to compute one node, chosen by measurement."""
