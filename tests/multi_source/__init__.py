"""Tests of adaptation from several sources."""

import pytest

pytest.register_assert_rewrite("tests.multi_source.checks")
