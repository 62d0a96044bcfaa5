"""An alias of `megafp4.train.config.layout`, under the path that released scripts import."""

from megafp4.train.config.layout import Layout, plan_layout, ranks_needed

__all__ = ["Layout", "plan_layout", "ranks_needed"]
