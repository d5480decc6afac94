"""Networks give the same outputs in torch and in ONNX. Modules that need torch load late."""

import numpy as np
import onnxruntime
import pytest

from cadcore.models import SHIPPED_MODEL_DIRECTORY, Models
from cadcore.segmentation.inference import Network, NetworkSettings


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch", reason="needs the training extra")
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch


def run_onnx_model(path, inputs):
    session = onnxruntime.InferenceSession(path.read_bytes())
    return session.run(None, {session.get_inputs()[0].name: inputs.numpy()})


def test_exported_network_matches_torch_at_another_batch_and_input_size(torch, tmp_path):
    from cadcore.training.detector.networks import build_mass_network
    from cadcore.training.loop import export_onnx

    network, inputs = build_mass_network(), torch.randn(2, 1, 16, 48, 32)
    network(inputs)
    path, settings = tmp_path / "net.onnx", NetworkSettings(hu_range=(-900, 50), logit_offset=2)
    export_onnx(network, (1, 32, 32, 32), ["scan", "logits"], path, settings, dynamic_shape=True)
    expected, exported = network(inputs).numpy(), Network(path)
    assert expected.std() > 0.003
    np.testing.assert_allclose(exported.run_batch(inputs.numpy())[0], expected, atol=1e-5)
    assert exported.settings == settings


@pytest.mark.usefixtures("torch")
def test_classifier_uses_offset_in_its_file_or_else_that_of_0_3_0(tmp_path):
    import onnx

    from cadcore.training.loop import write_network_settings

    model = onnx.load(SHIPPED_MODEL_DIRECTORY / "judge.onnx")
    del model.metadata_props[:]
    onnx.save(model, tmp_path / "judge.onnx")
    assert Models(tmp_path).detector.classifier_settings.calibrate_logit(4) == pytest.approx(0.7)
    write_network_settings(tmp_path / "judge.onnx", NetworkSettings(logit_offset=-1))
    assert Models(tmp_path).detector.classifier_settings.calibrate_logit(4) == 3


def test_nodule_classifier_starts_from_shipped_segmenter_weights(torch):
    from cadcore.training.segmenter.classifier_network import ClassifierNetwork

    inputs, path = torch.randn(1, 4, 24, 32, 32), SHIPPED_MODEL_DIRECTORY / "segmenter.onnx"
    np.testing.assert_allclose(
        ClassifierNetwork(path)(inputs), run_onnx_model(path, inputs)[1], atol=1e-3
    )
