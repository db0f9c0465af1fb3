"""Running an exported model with ONNX Runtime."""

import pytest


def onnx_risk(path, frame):
    onnxruntime = pytest.importorskip("onnxruntime", reason="it has no build for Python 3.15")
    session, feed = onnxruntime.InferenceSession(path), {}
    for model_input in session.get_inputs():
        cells = frame[model_input.name]
        is_text = model_input.type == "tensor(string)"
        feed[model_input.name] = (
            cells.fillna("").astype(str).to_numpy(object) if is_text else cells.to_numpy(float)
        )
    return session.run(["risk"], feed)[0]
