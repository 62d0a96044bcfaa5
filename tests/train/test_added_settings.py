"""Config files, run folders and checkpoints from before a setting existed."""

import dataclasses
import json
import zlib

import pytest
import yaml
from released.probes import FIXTURES, stored

from megafp4.machine.shipped import config_dir
from megafp4.train.checkpoint.manifest import read_manifest
from megafp4.train.command.loading import load_config
from megafp4.train.config.naming import run_directory
from megafp4.train.config.schema import added_settings
from megafp4.train.logs import run_folder


def released_config(*overrides):
    return load_config(["parallel.tp=2", *stored("run")["overrides"], "recipe=search", "data.version=1", *overrides])


def test_the_config_files_give_each_added_setting_its_default():
    settings = dataclasses.asdict(load_config(["recipe=none", "data.version=1"]))
    assert {key: settings[key.split(".")[0]][key.split(".")[1]] for key in added_settings()} == added_settings()


def test_a_file_that_lacks_a_setting_takes_an_override_of_it():
    assert "router_scale" not in yaml.safe_load((config_dir() / "model/tiny_moe.yaml").read_text())
    plain, same, other = (
        load_config(["recipe=none", *each]) for each in ([], ["model.router_scale=1"], ["model.router_scale=2"])
    )
    assert other.model.router_scale == 2
    assert run_directory(plain) == run_directory(same) != run_directory(other)


def test_a_released_run_folder_counts_as_having_the_defaults():
    assert run_folder.changed_settings(FIXTURES / "run", released_config()) == []
    changed = released_config("model.router=sigmoid", "optimizer.schedule=wsd")
    assert run_folder.changed_settings(FIXTURES / "run", changed) == [
        "model.router was softmax, now sigmoid",
        "optimizer.schedule was cosine, now wsd",
    ]


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_checkpoint_counts_as_having_the_defaults(version, tmp_path):
    content = json.loads((FIXTURES / "run/checkpoints/step_00000003/megafp4.json").read_text())
    del content["checksum"]
    content["format_version"] = version
    content["checksum"] = zlib.crc32(json.dumps(content, sort_keys=True).encode())
    (tmp_path / "megafp4.json").write_text(json.dumps(content))
    assert "router" not in content["settings"]["model"]
    settings, expected = read_manifest(tmp_path).settings, dataclasses.asdict(released_config())
    for section in ("model", "data", "parallel"):
        assert settings[section] == expected[section]
