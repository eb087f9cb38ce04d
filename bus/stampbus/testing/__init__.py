"""Test apps without a broker or a worker."""

from stampbus.testing.harness import Harness
from stampbus.testing.routes import assert_all_routed

__all__ = ["Harness", "assert_all_routed"]
