import os
import re
import subprocess
import sys
from pathlib import Path

import fusemm
import pytest
import torch
from fusemm import _libraries
from layers import assert_close, randn

ROOT = Path(__file__).parents[2]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_layer(capsys):
    exec(python_blocks("README.md")[1], {})
    shape, error = capsys.readouterr().out.split(" relative error ")
    assert shape == "torch.Size([16, 1024])" and float(error) < 0.01


def test_the_manuals_mlp(device):
    weights = {"w_gate_up": randn(256, 128) / 16, "w_down": randn(128, 128) / 16, "w_norm": randn(128)}
    names = {name: weight.to(device) for name, weight in weights.items()}
    exec(python_blocks("docs/guide/python.md")[0], names)
    x = randn(3, 128)
    with fusemm.options(strict=True):
        got = names["mlp"](x.to(device)).cpu()
    gate, up = (torch.nn.functional.rms_norm(x, [128], weights["w_norm"]) @ weights["w_gate_up"].T).chunk(2, -1)
    want = (torch.nn.functional.silu(gate) * up) @ weights["w_down"].T
    assert_close(got - x, want, 0.1)  # Four roundings to E4M3.


def test_the_manuals_compiled_layer(capsys):
    names = {}
    exec(python_blocks("docs/guide/torch_compile.md")[0], names)
    assert_close(names["y"], names["model"](names["x"]), 0.02)
    assert "bf16 times s4" in capsys.readouterr().out


def test_the_manuals_jax_layer(capsys):
    pytest.importorskip("jax")
    names = {}
    exec(python_blocks("docs/guide/jax.md")[0], names)
    assert (names["y"] == 17).all()
    assert "bf16 times s4" in capsys.readouterr().out


def test_importing_fusemm_imports_no_framework():
    script = "import sys, fusemm; print(*{'torch', 'jax', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_the_package_carries_the_command():
    command = [sys.executable, "-m", "fusemm"]
    assert fusemm.__version__ in subprocess.check_output([*command, "info"], text=True)
    failure = subprocess.run([*command, "run", "absent.hlo"], capture_output=True, text=True)
    assert failure.returncode == 1 and "absent.hlo" in failure.stderr


def test_nvidias_packages_are_found_with_no_toolkit_and_no_active_environment():
    folders = [folder for folder in _libraries.find() if list(Path(folder).glob("libnvrtc.so.*"))]
    if not folders:
        pytest.skip("needs NVRTC as a package")
    script = "import fusemm._core as core; kernels, graph = core.KernelSet(), core.Graph()\n"
    script += "graph.output(-graph.parameter('f32', [8])); kernels.add(graph, core.Options(target='sm_90'))\n"
    script += "kernels.compile(lambda *progress: None); print(open('/proc/self/maps').read())"
    environment = {name: os.environ[name] for name in ("PYTHONPATH", "HOME") if name in os.environ}
    loaded = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert {str(Path(path).parent) for path in re.findall(r"/\S*libnvrtc\.so\S*", loaded)} == {
        os.path.realpath(folders[0])
    }
