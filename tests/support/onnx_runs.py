"""Running an exported model with ONNX Runtime."""

import pytest


def onnx_risk(path, frame):
    onnxruntime = pytest.importorskip("onnxruntime", reason="it has no build for Python 3.15")
    session, feed = onnxruntime.InferenceSession(path), {}
    for own in session.get_inputs():
        cells = frame[own.name]
        is_text = own.type == "tensor(string)"
        feed[own.name] = (
            cells.fillna("").astype(str).to_numpy(object) if is_text else cells.to_numpy(float)
        )
    return session.run(["risk"], feed)[0]
