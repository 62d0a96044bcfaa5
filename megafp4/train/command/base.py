"""The config that train.yaml starts from, with the text of --help."""

import textwrap

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from megafp4.machine.shipped import config_dir
from megafp4.train.config.schema import added_settings

_DEFAULT_FILES = ("model/tiny_moe", "recipe/fast", "parallel/default", "data/bytes", "optimizer/adamw", "stats/default")
_TEMPLATE = """usage: megafp4 train [key=value ...] [flags]

Train a model in NVFP4.
The arguments are Hydra's: --hydra-help lists its flags, such as --multirun and --cfg job.

Groups, chosen as in model=tiny_dense:

$APP_CONFIG_GROUPS

Settings, changed as in train.steps=100:
"""


def _help_template() -> str:
    """Return Hydra's `help.template`, in which the default files' comments explain the settings."""
    texts = {name: (config_dir() / f"{name}.yaml").read_text(encoding="utf-8") for name in (*_DEFAULT_FILES, "train")}
    groups = (f"\n{name.partition('/')[0]}:\n{textwrap.indent(texts[name], '  ')}" for name in _DEFAULT_FILES)
    return _TEMPLATE + "".join(groups) + "\n" + texts["train"].split("\n\n", 1)[1]  # without its defaults list


def store_base_config() -> None:
    """Give Hydra the config that train.yaml starts from: what a file may leave out, and Hydra's own settings."""
    base = OmegaConf.create(
        {
            # A run has its own folder and logs.
            "defaults": [{"override /hydra/job_logging": "none"}, {"override /hydra/hydra_logging": "none"}],
            "hydra": {"run": {"dir": "."}, "output_subdir": None, "help": {"template": _help_template()}},
            "recipe": {},
        }
    )
    for key, default in added_settings().items():
        OmegaConf.update(base, key, default)
    OmegaConf.set_struct(base.recipe, False)  # `megafp4.recipe` checks its keys
    ConfigStore.instance().store("_megafp4", base)
