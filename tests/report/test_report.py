import base64
import io
import itertools
import json
import math
import random
import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image

import megafp4 as mf
from megafp4.moe import MoELayer
from megafp4.report import curves, read_runs, render
from megafp4.report.__main__ import main
from megafp4.report.colours import LEVELS, NOT_FINITE, NOT_LOGGED
from megafp4.report.statistics import MAX_COLUMNS, layer_order
from megafp4.stats.keys import StatisticKey

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
DARKEST = LEVELS - 1


def write(folder, rows, tail=""):
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + tail)
    return folder


def body(*folders):
    page = render(read_runs(folders))
    return ElementTree.fromstring(page[page.index("<body>") : page.index("</html>")])


def text(element):
    return " ".join(element.itertext())


def maps(page):
    """Each heat map's levels, decoded from its image, by the panel's title."""
    found = {}
    for panel in page.findall(".//figure[@class='map']/svg/g"):
        png = base64.b64decode(panel.findall("image")[1].get("href").partition(",")[2])
        pixels = np.array(Image.open(io.BytesIO(png)))
        found.setdefault(panel.findtext("text"), []).append(pixels.tolist())
    return found


@pytest.fixture
def charts(monkeypatch):
    """The axes of each chart that has been drawn."""
    drawn, figure_of = [], curves.figure_of
    monkeypatch.setattr(curves, "figure_of", lambda *args: drawn.append(figure_of(*args).axes[0]) or drawn[-1].figure)
    return drawn


def test_the_command_writes_a_page_that_needs_nothing_else(tmp_path):
    write(tmp_path / "run", [{"step": 1, "loss": 2.5, "stats/a/weight/mse": 1}])
    subprocess.run([sys.executable, "-m", "megafp4.report", "run"], cwd=tmp_path, check=True)
    page = (tmp_path / "report.html").read_text()
    assert {address.partition(":")[0] for address in re.findall(r'(?:href|src)="([^"]*)', page)} == {"data"}
    assert "2.5000" in page and "<script" not in page and "url(" not in page


def test_curves_share_their_axes_and_show_the_gap(tmp_path, charts):
    first = write(tmp_path / "a" / "run", [{"step": s, "loss": 5 - s, "val_loss": 6 - s} for s in (1, 2, 3)])
    second = write(tmp_path / "b" / "run", [{"step": s, "loss": 4.0} for s in (1, 2, 3)])
    figures = body(first, second).findall(".//div[@class='charts']/figure")
    training, gap, validation = ([list(line.get_ydata()) for line in axes.lines] for axes in charts)
    assert training == [[4, 3, 2], [4, 4, 4]] and validation == [[5, 4, 3]] and gap[0] == [0, 1, 2]
    assert [figure.find("img").get("alt") for figure in figures] == ["a/run, b/run", "a/run", "b/run"]
    assert figures[2].findtext("figcaption") == "Training loss minus that of a/run"
    assert "step" in text(ElementTree.fromstring(base64.b64decode(figures[0].find("img").get("src").partition(",")[2])))


def test_a_loss_that_is_not_finite_breaks_the_line_and_is_marked(tmp_path, charts):
    losses = [3, 2, None, math.inf, 2, 1]
    page = body(write(tmp_path / "run", [{"step": s, "loss": loss} for s, loss in enumerate(losses, 1)]))
    np.testing.assert_array_equal(charts[0].lines[0].get_ydata(), [3, 2, np.nan, np.nan, 2, 1])
    assert list(charts[0].collections[0].get_offsets()[:, 0]) == [3, 4]
    assert "not finite: 2, the first at step 3" in text(page)


def test_heat_maps_put_each_value_in_its_cell_on_a_shared_scale(tmp_path):
    rows = [
        {"step": 10, "stats/l.10/weight/mse": 1, "stats/l.2/weight/mse": 2, "stats/l.2/gradient/snr_db": 20},
        {"step": 20, "stats/l.10/weight/mse": None, "stats/l.2/gradient/snr_db": 10},
    ]
    other = write(tmp_path / "other", [{"step": 1, "stats/l.2/weight/mse": 4}])
    assert maps(body(write(tmp_path / "run", rows), other)) == {
        "gradient": [[[0, DARKEST]]],
        "weight": [[[DARKEST // 3, NOT_LOGGED], [0, NOT_FINITE]], [[DARKEST]]],
    }


def test_merged_columns_hold_the_means_of_their_steps(tmp_path):
    rows = [
        {"step": s, "stats/a/weight/mse": s} | ({"stats/b/weight/mse": 7} if s > 501 else {}) for s in range(1, 1001)
    ]
    statistics = read_runs([write(tmp_path / "run", rows)])[0].statistics
    a, b = (statistics.means[statistics.index[StatisticKey(layer, None, "weight", "mse")]] for layer in "ab")
    ends = np.array([0, *statistics.steps])
    assert MAX_COLUMNS / 2 <= len(a) <= MAX_COLUMNS and ends[-1] == 1000
    np.testing.assert_array_equal(a, (ends[:-1] + 1 + ends[1:]) / 2)
    np.testing.assert_array_equal(b, np.where(ends[1:] > 501, 7, np.nan))


def test_the_worst_layers_are_ranked_by_the_end_of_the_run(tmp_path):
    def row(step):
        values = {"early": 1 if step > 8 else 90, "b": 3, "c": 2, "d": 4}
        names = ("snr_db", "underflows%")
        return {"step": step} | {f"stats/{k}/weight/{name}": v for k, v in values.items() for name in names}

    table = body(write(tmp_path / "run", map(row, range(1, 11)))).find(".//table[@class='worst']")
    assert [text(line).split() for line in table[1:]] == [
        ["snr_db", "1", "early", "2", "c", "3", "b"],
        ["underflows%", "4", "d", "3", "b", "2", "c"],
    ]


def test_expert_load(tmp_path):
    row = {"step": 1, "stats/moe/expert1/gradient/clipped%": 9}
    for expert, (tokens, zeros) in enumerate([(0, 100), (80, 0), (40, 0)]):
        row |= {f"stats/moe/expert{expert}/tokens": tokens, f"stats/moe/expert{expert}/zero_weight_gradients%": zeros}
    page = body(write(tmp_path / "run", [row]))
    assert maps(page) == {
        "tokens ÷ even share": [[[0, DARKEST, LEVELS // 2]]],
        "busiest expert ÷ even share": [[[DARKEST]]],
        "zero_weight_gradients%": [[[DARKEST, 0, 0]]],
    }
    assert "clipped% 9 moe, expert 1" in text(page) and "100 moe, expert 0" in text(page)


def test_the_two_linears_of_the_same_experts_share_a_row(tmp_path):
    row = {"step": 1}
    for layer, linear, expert in itertools.product((0, 1), (1, 2), (0, 1)):
        name = f"stats/layers.{layer}.experts.fc{linear}/expert{expert}"
        row |= {
            f"{name}/tokens": 10 * (expert != layer),
            f"{name}/zero_weight_gradients%": 100 * (linear == 2) * expert,
        }
    page = body(write(tmp_path / "run", [row]))
    assert maps(page)["tokens ÷ even share"] == [[[0, DARKEST], [DARKEST, 0]]]
    assert maps(page)["zero_weight_gradients%"] == [[[0, DARKEST]] * 2] and "layers.1.experts" in page.itertext()


def test_colours_do_not_magnify_a_small_spread(tmp_path):
    rows = [{"step": s, "stats/a/weight/snr_db": 20 + 0.2 * s, "stats/a/gradient/mse": 1 + 0.02 * s} for s in (0, 1)]
    assert maps(body(write(tmp_path / "run", rows))) == {"weight": [[[2, 0]]], "gradient": [[[0, 1]]]}


def test_runs_are_compared_by_their_gap_their_settings_and_their_other_curves(tmp_path):
    def run(name, steps, loss, settings):
        other = {"grad_norm": 1, "lr": 0.1, "tokens_per_second": 500}
        folder = write(tmp_path / name, [{"step": s, "loss": 1, "val_loss": loss / s} | other for s in steps])
        (folder / "config.yaml").write_text(f"{{run: {{dir: {name}}}, model: {{name: same}}, train: {settings}}}")
        return folder

    page = body(run("a", (1, 2, 3), 2, "{seed: 0}"), run("b", (1, 2), 2.1, "{seed: 1, added_since: 5}"))
    assert "+5.00% in validation, at step 2 500" in text(page.find(".//table[@class='runs']"))
    assert text(page.find(".//table[@class='settings']")).split() == ["a", "b", "train.seed", "0", "1"]
    assert {"Gradient norm", "Learning rate", "Tokens a second"} < {each.text for each in page.iter("figcaption")}


def test_it_understands_every_key_that_the_collector_writes(tmp_path):
    layer = MoELayer(32, 32, 4, 2, recipe="nvidia")
    with mf.stats.Collector(every=1) as collector, mf.step(1):
        layer(torch.randn(32, 32)).square().sum().backward()
        values = collector.reduce()
    folder = write(tmp_path / "run", [{"step": 1, **values}])
    keys = read_runs([folder])[0].statistics.index
    assert len(keys) == len(values) and not any("/" in key.layer for key in keys)
    assert set(maps(body(folder))) >= {"activation", "weight", "gradient"}


def test_names_stay_text(tmp_path):
    run, layer, statistic = '<img src=x> & "ü"', "</title></svg><script>alert(1)</script>", "<u>"
    row = {"step": 1, "loss": 1, f"stats/{layer}/weight/{statistic}": 1, f"stats/{layer}/expert0/tokens": 1}
    page = body(write(tmp_path / run, [row]), write(tmp_path / "other", [row]))
    assert not {"script", "u"} & {element.tag for element in page.iter()}
    assert all(image.get("src").startswith("data:") for image in page.iter("img"))
    assert {run, layer, statistic} <= set(page.itertext())


@pytest.mark.parametrize(
    ("rows", "tail", "says"),
    [
        ([], "", "None was logged"),
        ([{"step": 1, "loss": 2}], "\n", "These runs logged no statistics"),
        ([{"step": 1, "loss": 2}], '{"step": 2, "lo', "cut short"),
        ([{"step": 1, "loss": 2}], '{"step": 2, "loss": 4}', "3.0000"),
        ([{"step": 0, "loss": None, "stats/a/weight/mse": None, "stats/a/expert0/tokens": 0}], "", "not finite a"),
        ([{"step": 1, "loss": 2}, {"step": 2, "loss": 3e38}, {"step": 3, "loss": 10**400}], "", "first at step 3"),
    ],
)
def test_sparse_and_unfinished_runs(tmp_path, rows, tail, says):
    assert says in text(body(write(tmp_path / "run", rows, tail)))


@pytest.mark.parametrize(
    ("arguments", "tail", "message"),
    [
        (["runs/a", "gone"], "", "the folder gone does not exist"),
        (["runs"], "", "runs holds no metrics.jsonl; did you mean runs/a?"),
        (["runs/a/metrics.jsonl"], "", "is not a folder"),
        (["runs/a"], '{"step"\n{"step": 3}\n', "runs/a/metrics.jsonl, line 2: not JSON"),
        (["runs/a"], '{"loss": 1}\n', "line 2: expected an object with a whole number"),
        (["runs/a"], '{"step": 2, "loss": "low"}\n', "line 2: loss must be a number or null"),
        (["runs/a", "-o", "runs"], "", "Is a directory"),
        (["runs/a", "-o", "runs/a/metrics.jsonl"], "", "must not replace"),
    ],
)
def test_bad_input_is_one_clear_line(tmp_path, monkeypatch, capsys, arguments, tail, message):
    write(tmp_path / "runs" / "a", [{"step": 1, "loss": 2}], tail)
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "report.html").exists()


def test_a_long_wide_run_stays_small_and_keeps_its_spike(tmp_path, charts):
    noise = random.Random(0)
    keys = [f"stats/layers.{n}/{tensor}/mse" for n in range(200) for tensor in ("activation", "weight", "gradient")]
    rows = (
        {"step": s, "loss": 9 if s == 54_321 else 3 - s / 100_000}
        | ({k: noise.random() for k in keys} if s % 500 == 0 else {})
        for s in range(1, 100_001)
    )
    page = body(write(tmp_path / "run", rows))
    assert len(ElementTree.tostring(page)) < 200_000
    assert len(maps(page)["weight"][0]) == 200
    (band,), (bottom, top) = charts[0].collections[0].get_paths(), charts[0].get_ylim()
    ((step, spike),) = band.vertices[band.vertices[:, 1] > 4]
    assert spike == 9 and abs(step - 54_321) < 250 and len(charts[0].lines[0].get_xdata()) == curves.MAX_POINTS
    assert 1.9 < bottom < 2 and 3 < top < 3.1


def test_layers_are_grouped_by_kind_and_ordered_by_depth():
    names = ["l.2.fc1", "l.10.fc1", "l.2.fc2", "l.10.fc2"]
    assert sorted(sorted(names), key=layer_order) == names
