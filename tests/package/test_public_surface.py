"""A program written against one release keeps working in every later one."""

from tests.support.helpers import ROOT
from tests.support.public_surface import surface

RELEASED = set((ROOT / "tests" / "data" / "public-surface.txt").read_text().splitlines())


def test_nothing_public_has_gone_or_changed():
    assert not RELEASED - set(surface())


def test_nothing_becomes_public_by_accident():
    assert not set(surface()) - RELEASED, "if these are meant to be public, see tests/support/public_surface.py"
