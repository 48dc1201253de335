"""The former home of ``engines.extents``."""

from durabench.engines.extents import ExtentMap

__all__ = ["ExtentMap"]
