import pytest
import torch

from attnhub.conformance.verdict import check_call
from tests.support.helpers import BACKENDS, DEVICE
from tests.tools.capture_activations import FILE


@pytest.mark.filterwarnings("error::attnhub.BackendFailureWarning")
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_pretrained_layer_gets_the_right_output_and_gradients(backend):
    # Not all 192 tokens: cuDNN's backward pass has a defect at that length, and would be refused.
    operands = {name: x[:, :190] for name, x in torch.load(FILE, map_location=DEVICE, weights_only=True).items()}
    assert operands["k"].abs().max() > 6 * operands["k"].std()  # real outliers, which Gaussian data would not have
    torch.manual_seed(0)
    check_call(operands | {"causal": True, "return_lse": "detached", "backend": backend}, wanted=("q", "k", "v"))
