from tests.programs import ROOT
from tests.simulated_cuda.library import TORCH_RELEASE


def test_the_simulated_device_is_written_for_the_pinned_torch():
    """Or a new pin would make CI skip every GPU test, and still pass."""
    assert f"\ntorch=={TORCH_RELEASE}." in "\n" + (ROOT / "requirements-dev.txt").read_text()
