"""Saving into a folder that holds a model gives the new one whole, or leaves the old one."""

import itertools
import os
import resource
from pathlib import Path

import checkpoint_writers as writers
import pytest
import torch
from fusemm.torch import from_pretrained, quantize
from tiny_models import tiny_model, tokens

NEW_FILES = {"config.json", "generation_config.json", "model.safetensors"}


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(params=["bf16", "fp8 in shards"])
def folder(request, tmp_path):
    if request.param == "bf16":
        tiny_model(dtype=torch.bfloat16).save_pretrained(tmp_path)
    else:
        quantize(tiny_model(), "fp8").save_pretrained(tmp_path, max_shard_size="40KB")
    (tmp_path / "tokenizer.json").write_text("{}")
    return tmp_path


@pytest.fixture
def model():
    return quantize(tiny_model(dtype=torch.bfloat16, seed=1), "int4")


def save_to_a_full_disk(model, folder, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(Exception, match="too large"):
            model.save_pretrained(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("room", [100, 8000])
def test_a_full_disk_changes_nothing(room, model, folder):
    before = contents(folder)
    save_to_a_full_disk(model, folder, room)
    save_to_a_full_disk(model, folder / "new" / "deeper", room)
    assert contents(folder) == before


@pytest.mark.parametrize("is_moved", [False, True])
def test_an_interrupt_at_any_move_changes_nothing(is_moved, model, folder, monkeypatch):
    before, move = contents(folder), Path.replace

    def interrupted(source, target):
        is_due = next(calls) == step
        if is_moved or not is_due:
            move(source, target)
        if is_due:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    for step in itertools.count():  # noqa: B007
        calls = itertools.count()
        try:
            model.save_pretrained(folder)
            break
        except KeyboardInterrupt:
            assert contents(folder) == before
    assert step >= 2 * len(NEW_FILES)


def test_no_mixture_of_old_and_new_files_ever_has_a_config(model, folder, monkeypatch):
    """This is what a killed process leaves."""
    has_config, move = [], Path.replace

    def watched(source, target):
        move(source, target)
        has_config.append((folder / "config.json").exists())

    monkeypatch.setattr(Path, "replace", watched)
    model.save_pretrained(folder)
    assert has_config.index(True) == len(has_config) - 1


def test_old_files_that_cannot_be_put_back_are_kept(model, folder, monkeypatch):
    before, move = contents(folder), Path.replace

    def only_out(source, target):
        if target.parent == folder:
            raise OSError("the disk is gone")
        move(source, target)

    monkeypatch.setattr(Path, "replace", only_out)
    with pytest.raises(OSError, match="the disk is gone"):
        model.save_pretrained(folder)
    assert set(before.values()) <= set(contents(folder).values())


@pytest.mark.parametrize("max_shard_size", ["1GB", "30KB"])
def test_nothing_of_the_old_model_stays(max_shard_size, model, folder, tmp_path_factory):
    empty = tmp_path_factory.mktemp("empty")
    for place in folder, empty:
        model.save_pretrained(place, max_shard_size=max_shard_size)
    assert contents(folder) == contents(empty) | {Path("tokenizer.json"): b"{}"}


def test_a_model_is_saved_over_the_checkpoint_that_it_came_from(tmp_path):
    writers.write(tiny_model(), writers.gptq(), tmp_path, shards=3)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    model = from_pretrained(tmp_path, device="cpu")
    logits = model(tokens()).logits
    model.save_pretrained(tmp_path)
    assert set(os.listdir(tmp_path)) == NEW_FILES | {"plain"}
    assert torch.equal(model(tokens()).logits, logits)
    assert torch.equal(from_pretrained(tmp_path, device="cpu")(tokens()).logits, logits)


def test_files_that_the_folder_only_links_to_stay(model, folder, tmp_path_factory):
    """As in the hub's cache."""
    before, links = contents(folder), tmp_path_factory.mktemp("links")
    for file in folder.iterdir():
        (links / file.name).symlink_to(file)
    model.save_pretrained(links)
    assert contents(folder) == before


def test_a_folder_with_an_adapter_is_refused(model, folder):
    (folder / "adapter_config.json").write_text("{}")
    before = contents(folder)
    with pytest.raises(ValueError, match=r"adapter_config\.json would add an adapter"):
        model.save_pretrained(folder)
    assert contents(folder) == before


def test_a_file_in_the_place_of_the_folder_is_an_error(model, tmp_path):
    (tmp_path / "taken").write_text("mine")
    with pytest.raises(FileExistsError):
        model.save_pretrained(tmp_path / "taken")
    assert contents(tmp_path) == {Path("taken"): b"mine"}
