"""The runtime's own recipes. Usage: python stock.py MODEL FEEDS OUT_DIR RECIPE

Each quantizer runs with its defaults, and again as its documentation advises for x86.
"""

from __future__ import annotations

import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.transformers import optimizer

CALIBRATION_FEEDS = 24
CAREFUL = {"per_channel": True, "reduce_range": True}


class Calibration(quantization.CalibrationDataReader):  # type: ignore[misc]
    """Gives the static quantizer some of the feeds that a study has."""

    def __init__(self, folder: Path) -> None:
        files = sorted(folder.glob("*.npz"))[:CALIBRATION_FEEDS]
        self._feeds = (dict(np.load(file)) for file in files)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def prepared(model: Path) -> Path:
    """Fold and infer shapes, at an opset that has scales for each channel."""
    proto = onnx.load(model)
    if next(each.version for each in proto.opset_import if not each.domain) < 13:
        onnx.save(onnx.version_converter.convert_version(proto, 13), model)
    with suppress(Exception):
        quantization.quant_pre_process(model, model, skip_symbolic_shape=True)
    return model


def main(original: Path, feeds: Path, out: Path, recipe: str) -> None:
    """Write the recipe's model. The quantizers write beside their input, so they get a copy."""
    model, result = Path(shutil.copy(original, "copy.onnx")), out / "model.onnx"
    if recipe == "fusion":
        optimizer.optimize_model(str(model), opt_level=0).save_model_to_file(str(result))
    elif recipe == "dynamic":
        quantization.quantize_dynamic(model, result)
    elif recipe == "careful-dynamic":
        products = ["MatMul", "Gemm", "Attention", "LSTM"]
        quantization.quantize_dynamic(prepared(model), result, products, **CAREFUL)
    elif recipe == "static":
        quantization.quantize_static(model, result, Calibration(feeds))
    else:
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            prepared(model), result, Calibration(feeds), activation_type=unsigned, **CAREFUL
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])
