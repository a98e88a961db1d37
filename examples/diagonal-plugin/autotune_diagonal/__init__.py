"""What this package adds to autotune. Every command imports this module, so it stays light."""

from pathlib import Path

from autotune.plugins import Plugin, Rewrite

plugin = Plugin(
    parts=(
        Rewrite(
            "diagonal_matmul",
            code="autotune_diagonal.rewrite:diagonal_matmul",
            assumes=(
                "A product with a diagonal matrix no longer multiplies by its zeros, so a NaN or "
                "an infinity stays in its own column, where the original spreads it to the row."
            ),
        ),
    ),
    knobs=Path(__file__).with_name("knobs.toml"),
)
