"""The sinks by themselves. test_command.py reads a real wandb run back."""

import math
import os
import subprocess
import sys
import time

import pytest
from large_run import wide_row
from wandb_files import read_wandb_history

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


def test_json_lines_are_read_from_their_end_and_zeros_left_by_a_power_cut_are_dropped(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text('not read\n{"step": 7}\n{"step": 8}\n\0\0\0p": 9}\n\0\0')
    with JsonLinesSink(path, keep_through_step=9) as sink:
        assert list(sink.rows(8)) == [{"step": 8}] and sink.dropped_rows
    assert path.read_text().endswith("8}\n")


def test_an_offline_run_goes_on_in_a_second_file_with_each_step_once(tmp_path):
    asked = []

    def history(first_step):
        asked.append(first_step)
        return ({"step": step, "loss": step} for step in range(first_step, 5))

    with WandbSink(tmp_path, mode="offline", run_id="same") as sink:
        for step in (1, 2):
            sink.write({"step": step, "loss": step})
    time.sleep(1)  # the folders are named by the second
    killed = f"""import os, time; from megafp4.stats.sinks import WandbSink
sink = WandbSink({str(tmp_path)!r}, mode="offline", run_id="same")
sink.write(dict(step=3, loss=3, long="x" * 100_000)); time.sleep(1); os.killpg(0, 9)"""
    own_service = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
    assert subprocess.run([sys.executable, "-c", killed], env=own_service, start_new_session=True).returncode == -9
    with WandbSink(tmp_path, mode="offline", run_id="same", history=history) as sink:
        for step in (2, 5):
            sink.write({"step": step, "loss": step})
    assert len(list(tmp_path.glob("wandb/superseded-*"))) == 1
    assert asked == [3] and [row["loss"] for row in read_wandb_history(tmp_path)] == [1, 2, 3, 4, 5]


def test_the_dashboard_of_the_30b_model_is_short_and_starts_with_the_worst(tmp_path):
    row = wide_row(step=10)
    assert sum(key.startswith("stats/") for key in row) == 28_020
    layer = "decoder.layers.3.mlp.experts.linear_fc1"
    row |= {f"stats/{layer}/weight/snr_db": -5.0, f"stats/{layer}/gradient/mse": 7.0, f"stats/{layer}/weight/mse": None}
    row |= {f"stats/{layer}/expert{expert}/tokens": 100.0 * (expert < 32) for expert in range(128)}
    for kind in ("dashboard", "all"):
        with WandbSink(tmp_path / kind, mode="offline", statistics=kind) as sink:
            sink.write(row)
    (logged,), (everything,) = read_wandb_history(tmp_path / "dashboard"), read_wandb_history(tmp_path / "all")
    assert len(logged) < 4000 and everything.keys() >= logged.keys() | row.keys() - {"step"}
    assert min(key for key in logged if "/" in key).startswith("0_summary/")
    worst = [logged[f"0_summary/{name}"] for name in ("worst_weight_snr_db", "worst_gradient_mse", "expert_imbalance")]
    assert worst == [-5, 7, 4] and math.isnan(logged["0_summary/worst_weight_mse"])
    assert logged[f"snr_db/weight/{layer}"] == -5
    counts = logged[f"experts_tokens/{layer}.values"]
    assert (counts[0], counts[-1], sum(counts)) == (96, 32, 128)
