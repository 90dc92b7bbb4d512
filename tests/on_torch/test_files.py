"""PyTorch's files as people have them, and `polymp convert`."""

import argparse
import json
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file
from typer.testing import CliRunner

import polymp
from polymp.cli import app


def network():
    layers = torch.nn.Embedding(3, 3), torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)
    return torch.nn.Sequential(*layers)


def assert_same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def convert(*arguments):
    return CliRunner().invoke(app, ["convert", *map(str, arguments)], catch_exceptions=False).stdout


@pytest.mark.parametrize("zipped", [True, False])
def test_views_parameters_and_a_training_scripts_extras(tmp_path, zipped):
    saved, loaded = network(), network()
    saved[1].weight.data = torch.randn(5, 4)[1:4, 1:].T
    state = torch.nn.DataParallel(saved).state_dict(keep_vars=True)
    content = {"model": state, "args": argparse.Namespace(lr=1), "best": np.float64(0.5)}
    torch.save(content, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
    with pytest.warns(match=r"argparse\.Namespace.*not run"):
        polymp.load_weights(loaded, tmp_path / "a.pth")
    assert_same(loaded, saved)


@pytest.mark.parametrize(("name", "save"), [("bin", torch.save), ("safetensors", save_file)])
def test_several_files_with_an_index(tmp_path, name, save):
    saved, loaded = network(), network()
    files = {key: f"part-{key[0]}.{name}" for key in saved.state_dict()}
    for file in set(files.values()):
        save({k: v for k, v in saved.state_dict().items() if files[k] == file}, tmp_path / file)
    (tmp_path / f"model.{name}.index.json").write_text(json.dumps({"weight_map": files}))
    polymp.load_weights(loaded, tmp_path)
    assert_same(loaded, saved)


@pytest.mark.parametrize("name", ["a.pt", "a.pdparams", "a/pickled_data"])
def test_reading_runs_no_code(tmp_path, name):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "a").mkdir()
    content = {"data": {"weight": MakesAFolder()}}
    if name == "a.pt":
        torch.save(content, tmp_path / name)
    else:
        (tmp_path / name).write_bytes(pickle.dumps(content))
    with pytest.warns(match="mkdir"), pytest.raises(polymp.SetupError, match="no state dict"):
        polymp.load_weights(network(), tmp_path / name.partition("/")[0])
    assert not (tmp_path / "ran").exists()


def test_a_damaged_file_is_named(tmp_path):
    torch.save({"weight": torch.ones(4)}, tmp_path / "good.pt")
    data = (tmp_path / "good.pt").read_bytes()
    (tmp_path / "cut.pt").write_bytes(data[: len(data) // 2])
    (tmp_path / "empty.pdparams").touch()
    (tmp_path / "pointer.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with (
        zipfile.ZipFile(tmp_path / "good.pt") as good,
        zipfile.ZipFile(tmp_path / "short.pt", "w") as bad,
    ):
        for name in good.namelist():
            bad.writestr(name, good.read(name)[: 4 if name.endswith("data/0") else None])
    for name in ("cut.pt", "empty.pdparams", "pointer.bin", "short.pt"):
        with pytest.raises(polymp.SetupError, match=f"Cannot read .*{name}"):
            polymp.load_weights(network(), tmp_path / name)


def test_convert_needs_layer_types_and_takes_them_in_three_ways(tmp_path):
    model, source = network(), tmp_path / "a.pt"
    torch.save(model.state_dict(), source)
    with pytest.raises(polymp.SetupError, match=r"0\.weight, 1\.weight.*--linear"):
        convert(source, tmp_path / "b.pdparams")
    factory = tmp_path / "net.py"
    factory.write_text(
        "from torch.nn import *\n"
        "def build(): return Sequential(Embedding(3, 3), Linear(3, 3), BatchNorm1d(3))"
    )
    polymp.save_weights(model, tmp_path / "a.safetensors")
    for number, way in enumerate(
        (
            [source, "--linear", 1, "--keep", 0],
            [source, "--model", f"{factory}:build"],
            [tmp_path / "a.safetensors"],
        )
    ):
        assert "1 transposed: 1.weight" in convert(*way, tmp_path / f"{number}.pdparams")
        written = pickle.loads((tmp_path / f"{number}.pdparams").read_bytes())
        assert np.array_equal(written["1.weight"], model[1].weight.detach().T)
        assert np.array_equal(written["0.weight"], model[0].weight.detach())
        assert np.array_equal(written["2._variance"], model[2].running_var)
    convert(tmp_path / "0.pdparams", tmp_path / "back.pt", "--linear", 1, "--keep", 0)
    torch.testing.assert_close(torch.load(tmp_path / "back.pt"), model.state_dict(), rtol=0, atol=0)
    with pytest.raises(polymp.SetupError, match="exists"):
        convert(source, tmp_path / "a.safetensors")
    convert(
        source, tmp_path / "a.safetensors", "--overwrite", "--dtype", "fp16", "--rename", "^0=e"
    )
    assert load_file(tmp_path / "a.safetensors")["e.weight"].dtype == np.float16
