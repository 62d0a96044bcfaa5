"""The text of --help. The comments of the default config files explain the settings."""

import textwrap

from megafp4.recipe.shipped import config_dir

_DEFAULT_FILES = ("model/tiny_moe", "recipe/fast", "parallel/default", "data/bytes", "optimizer/adamw", "stats/default")
_TEMPLATE = """Train a model in NVFP4.
The arguments are Hydra's: --hydra-help lists its flags, such as --multirun and --cfg job.

Groups, chosen as in model=tiny_dense:

$APP_CONFIG_GROUPS

Settings, changed as in train.steps=100:
"""


def help_template() -> str:
    """Return Hydra's `help.template`."""
    texts = {name: (config_dir() / f"{name}.yaml").read_text(encoding="utf-8") for name in (*_DEFAULT_FILES, "train")}
    groups = (f"\n{name.partition('/')[0]}:\n{textwrap.indent(texts[name], '  ')}" for name in _DEFAULT_FILES)
    return _TEMPLATE + "".join(groups) + "\n" + texts["train"].split("\n\n", 1)[1]  # without its defaults list
