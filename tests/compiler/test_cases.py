"""Every program in `cases/` converts as its table says, and computes what it did."""

import pytest

from tests.compiler.case import CASES
from tests.compiler.harness import check


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    check(CASES[name])
