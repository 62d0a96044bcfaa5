"""The sinks by themselves. test_command.py reads a real wandb run back."""

import math

import pytest

from megafp4.stats.sinks import JsonLinesSink, WandbSink, choose_wandb_mode, has_wandb_login


@pytest.fixture(autouse=True)
def no_wandb_login(monkeypatch, tmp_path):
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_BASE_URL", "WANDB_MODE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))


def test_json_lines_are_flushed_as_strict_json(tmp_path):
    with JsonLinesSink(tmp_path / "metrics.jsonl") as sink:
        sink.write({"step": 1, "loss": math.nan})
        assert sink.path.read_text() == '{"step": 1, "loss": null}\n'


@pytest.mark.parametrize(("keep_through_step", "steps"), [(None, [1, 2]), (5, [1, 2]), (1, [1]), (0, [])])
def test_json_lines_drop_later_rows_and_a_torn_one(tmp_path, keep_through_step, steps):
    path = tmp_path / "metrics.jsonl"
    path.write_text('{"step": 1}\n{"step": 2}\n{"ste')
    with JsonLinesSink(path, keep_through_step) as sink:
        sink.write({"step": 9})
    assert path.read_text().splitlines() == [f'{{"step": {step}}}' for step in [*steps, 9]]


def test_login_is_found_only_for_the_wandb_host(tmp_path):
    assert not has_wandb_login()
    (tmp_path / "netrc").write_text("machine example.org login user password placeholder\n")
    assert not has_wandb_login()
    (tmp_path / "netrc").write_text("machine api.wandb.ai login user password placeholder\n")
    assert has_wandb_login()


def test_online_without_a_login_is_an_error_and_not_a_prompt(tmp_path):
    with pytest.raises(ValueError, match="wandb login"):
        WandbSink(tmp_path, mode="online")


def test_a_failure_in_wandb_warns_and_is_not_raised(tmp_path):
    with pytest.warns(RuntimeWarning, match="wandb failed"):
        sink = WandbSink(tmp_path, mode="offline", project="no/slashes")
    with sink:
        sink.write({"step": 1, "loss": 1.0})
    assert sink.mode == "disabled"


@pytest.mark.parametrize(("wish", "mode"), [("dryrun", "offline"), ("online", "offline"), ("disabled", "disabled")])
def test_no_value_of_wandb_mode_stops_a_run(monkeypatch, wish, mode):
    monkeypatch.setenv("WANDB_MODE", wish)
    assert choose_wandb_mode("auto") == mode
