"""Defaults that must be right for a real model, and files that must not get through to Hydra."""

from pathlib import Path

import pytest
from tiny_models import tiny_model

import megafp4 as mf
from megafp4.stats.sinks import choose_wandb_mode
from megafp4.train.command.loading import load_config
from megafp4.train.config.naming import run_directory
from megafp4.train.logs import run_folder


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("kind", "options", "weight"),
    [("llama", {}, 0), ("qwen3_moe", {"router_aux_loss_coef": 0.002}, 0.002), ("deepseek_v3", {}, 1e-4)],
)
def test_tuning_gets_a_low_rate_and_the_models_own_balancing(kind, options, weight):
    tiny_model(kind, **options).config.save_pretrained("model")
    config = load_config(["train.from_pretrained=model"])
    assert (config.optimizer.lr, config.model.load_balancing_weight) == (5e-5, weight)
    named = load_config(["train.from_pretrained=model", "optimizer.lr=3e-3", "model.load_balancing_weight=0.01"])
    assert (named.optimizer.lr, named.model.load_balancing_weight) == (3e-3, 0.01)

    # Those were the release's defaults, so its command must find that folder, and keep them.
    run_directory(named).mkdir(parents=True)
    run_folder.record_settings(run_directory(named), named)
    assert load_config(["train.from_pretrained=model"]) == named


@pytest.mark.parametrize(("variable", "mode"), [("", "offline"), ("online", "online"), ("disabled", "disabled")])
def test_a_login_alone_uploads_nothing(monkeypatch, variable, mode):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setenv("WANDB_MODE", variable)
    assert choose_wandb_mode(load_config().wandb.mode) == mode


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 10))
MONSTERS = {
    "": "empty|mapping",
    "# only a comment\n": "empty|mapping",
    "- weight\n": "mapping",
    LAUGHS: "aliases",
    "weight: &self {block: *self}": "aliases",
    "exclude: " + "[" * 200 + "]" * 200: "nested",
}


@pytest.mark.parametrize("text", MONSTERS, ids=range(len(MONSTERS)))
def test_an_empty_or_monstrous_file_is_refused_in_one_line(text):
    for file in ("my/recipe/bad.yaml", "my/optimizer/bad.yaml", "my/job.yaml"):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Path(file).write_text(text)
    folder = f"--config-dir={Path.cwd()}/my"
    for read in (
        lambda: mf.load_recipe("my/recipe/bad.yaml"),
        lambda: load_config([folder, "recipe=bad"]),
        lambda: load_config([folder, "optimizer=bad"]),
        lambda: load_config([folder, "--config-name=job"]),
    ):
        with pytest.raises(ValueError, match=rf"\.yaml.*({MONSTERS[text]})") as error:
            read()
        assert "\n" not in str(error.value)
    assert load_config([folder]).recipe["name"] == "fast"  # a file that is not chosen does no harm


def test_a_monstrous_override_is_refused_in_one_line():
    with pytest.raises(ValueError, match="nested too deeply"):
        load_config(["recipe.exclude=" + "[" * 500 + "]" * 500])
