"""OpenVINO's own format. Usage: python openvino_convert.py MODEL FEEDS OUT_DIR openvino|nncf

With `nncf` the model is quantized to int8, in NNCF's mode for transformers if it has attention.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import openvino

CALIBRATION_FEEDS = 24


def main(original: Path, feeds: Path, out: Path, tool: str) -> None:
    """Write OUT_DIR/model.xml, whose float weights stay in float32."""
    model = openvino.convert_model(original)
    if tool == "nncf":
        import nncf

        samples = [dict(np.load(file)) for file in sorted(feeds.glob("*.npz"))[:CALIBRATION_FEEDS]]
        kinds = [operation.get_type_name() for operation in model.get_ops()]
        attends = kinds.count("Softmax") > 1 or "ScaledDotProductAttention" in kinds
        model = nncf.quantize(
            model,
            nncf.Dataset(samples),
            subset_size=len(samples),
            model_type=nncf.ModelType.TRANSFORMER if attends else None,
        )
    openvino.save_model(model, out / "model.xml", compress_to_fp16=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])
