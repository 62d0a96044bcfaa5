"""The package as users install it, away from the checkout."""

import json
import os
import subprocess
import sysconfig
import venv

import pytest
from other_versions import ROOT, python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_trains_with_a_recipe_of_the_users_own_and_exports(source, tmp_path):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "WANDB_"))}
    env |= {"MEGAFP4_CUDA_ARCHS": "none", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT, env=env)
    target = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    venv.create(tmp_path / "venv")
    installed = tmp_path / "venv/bin/python"
    python("-m", "pip", "--python", installed, "install", "--no-deps", target, env=env)
    # The dependencies are borrowed. A plain path does not bring in the hook of the editable install.
    (packages,) = tmp_path.glob("venv/lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def run(*arguments):
        result = subprocess.run([installed, *arguments], env=env, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    assert run("-c", "from megafp4.machine.shipped import config_dir; print(config_dir())").startswith(str(packages))
    (tmp_path / "mine/recipe").mkdir(parents=True)
    (tmp_path / "mine/recipe/tiles.yaml").write_text(
        "defaults: [4over6, _self_]\nname: tiles\nweight: {block: [16, 16]}"
    )
    job = ["-m", "megafp4.train", "hydra.searchpath=[file://mine]", "recipe=tiles", "parallel.tp=2", "train.steps=3"]
    output = run(
        "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", *job, "run.dir=run", "wandb.mode=offline"
    )
    assert "recipe         tiles" in output
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])["step"] == 3
    assert "Qwen3MoeForCausalLM" in run("-m", "megafp4.export", "run", "served")
