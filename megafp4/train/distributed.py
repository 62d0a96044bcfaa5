"""An alias of `megafp4.train.runtime.process_groups`, under the path that released scripts import."""

from megafp4.train.runtime.process_groups import barrier, choose_device, process_groups, start_model_parallel

__all__ = ["barrier", "choose_device", "process_groups", "start_model_parallel"]
