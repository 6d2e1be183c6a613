"""Every backend on calls with more tiles than a GPU has processors."""

import pytest

from tests.support.helpers import BACKENDS
from tests.support.holding import hold_to_spec
from tests.support.long_cases import LONG_CASES

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::attnhub.BackendFailureWarning")]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", LONG_CASES)
def test_long_case(name, backend):
    hold_to_spec(LONG_CASES[name], backend)
