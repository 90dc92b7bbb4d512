"""Choosing a backend."""

import pytest

from polymp import SetupError, registry
from polymp.interfaces.capabilities import FEATURES

OWN = registry.selected().name
OTHER = next(name for name in registry.specs() if name != OWN)


def test_nothing_binds_until_first_use(run_fresh, script):
    source = f"""
        import os, sys
        import polymp, polymp.cli, polymp.models
        from polymp import nn, ops
        polymp.models.LlamaConfig.tiny(), polymp.AdamW()
        assert not {{"torch", "paddle", "oneflow"}} & set(sys.modules)
        os.environ["POLYMP_BACKEND"] = " {OWN.upper()} "
        nn.Module
        assert polymp.backend() is polymp.set_backend("{OWN}")
        polymp.set_backend("{OTHER}")
    """
    done = run_fresh(script(source), code=1, POLYMP_BACKEND="nonsense")
    assert f"already uses the {OWN} backend" in done.stderr


def test_an_empty_variable_means_the_first_installed_and_loading_is_quiet(run_fresh):
    first = next(name for name, spec in registry.specs().items() if registry.is_installed(spec))
    done = run_fresh("-c", "import polymp; print(polymp.backend().name)", POLYMP_BACKEND="")
    assert (done.stdout, done.stderr) == (f"{first}\n", "")


def test_loading_leaves_ctrl_c_to_python(run_fresh, script):
    source = """
        import signal, polymp
        polymp.backend()
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            print("caught")
    """
    assert run_fresh(script(source)).stdout == "caught\n"


def test_names():
    assert list(registry.specs()) == ["torch", "paddle", "oneflow"]
    assert registry.find("PyTorch").name == "torch"
    assert registry.find("paddlepaddle ").name == "paddle"
    with pytest.raises(SetupError, match="Did you mean 'paddle'"):
        registry.find("padle")


def test_a_missing_framework_gets_its_install_line(run_fresh):
    missing = [spec for spec in registry.specs().values() if not registry.is_installed(spec)][-1]
    done = run_fresh("-m", "polymp", "train", code=2, POLYMP_BACKEND=missing.name)
    assert f'pip install ".[{missing.name}]"' in done.stderr
    assert ("Python 3.10" in done.stderr) == (missing.name == "oneflow")


@pytest.mark.once
def test_a_broken_framework_is_named(run_fresh, tmp_path):
    (tmp_path / f"{OTHER}.py").write_text("raise ImportError('libfoo.so is missing')")
    done = run_fresh(
        "-m", "polymp", "doctor", code=2, POLYMP_BACKEND=OTHER, PYTHONPATH=str(tmp_path)
    )
    assert f"{OTHER}: broken." in done.stdout
    assert "libfoo.so is missing" in done.stdout
    assert f"\n{OWN} " in done.stdout
    assert all(feature in done.stdout for feature in FEATURES)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_backend_declares_every_feature(device):
    for spec in registry.specs().values():
        assert spec.capabilities(device).keys() == FEATURES.keys()
