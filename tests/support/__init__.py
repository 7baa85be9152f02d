"""What the tests share: the corpus, LiteRT, a float64 reference and generated models."""

import pytest

pytest.register_assert_rewrite("support.checks")
