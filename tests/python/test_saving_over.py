"""Saving into a folder that holds a model gives the new one whole, or leaves the old one."""

import errno
import itertools
import os
import resource
import shutil
import tempfile
from pathlib import Path

import checkpoint_writers as writers
import pytest
import torch
from fusemm.torch import from_pretrained, quantize
from tiny_models import tiny_model, tokens, transformers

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


@pytest.fixture(params=["all links", "no link", "no symlink"])
def has_links(request, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EOPNOTSUPP, "not on this file system")

    if request.param != "all links":
        monkeypatch.setattr(os, request.param.removeprefix("no "), refuse)
    return request.param == "all links"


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
def test_an_interrupt_at_any_move_changes_nothing(is_moved, model, folder, has_links, monkeypatch):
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


def killed_saves(model, folder, monkeypatch, **options):
    """Saves, and gives copies beside the folder, as a kill would leave it after each rename and each removal."""
    copies = []

    def watched(call):
        def change(*args, **keywords):
            call(*args, **keywords)
            copies.append(Path(tempfile.mkdtemp(dir=folder.parent)))
            shutil.copytree(folder, copies[-1], symlinks=True, dirs_exist_ok=True)

        return change

    with monkeypatch.context() as patch:
        for name in "replace", "unlink":
            patch.setattr(Path, name, watched(getattr(Path, name)))
        model.save_pretrained(folder, **options)
    return copies


def visible(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def logits(folder):
    return from_pretrained(folder, device="cpu", progress=False)(tokens()).logits


@pytest.mark.parametrize("size", ["1GB", "30KB"])
def test_a_killed_save_leaves_the_old_model_or_the_new(size, model, folder, has_links, monkeypatch):
    old, old_logits, new_logits = visible(folder), logits(folder), model(tokens()).logits
    is_new = []
    for left in killed_saves(model, folder, monkeypatch, max_shard_size=size):
        if has_links or (left / "config.json").exists():
            assert visible(left) in (old, visible(folder))
        is_new.append(visible(left) != old)
        assert torch.equal(logits(left), new_logits if is_new[-1] else old_logits)
    assert is_new == sorted(is_new) and is_new[-1] and sum(is_new) >= len(NEW_FILES)


def test_transformers_and_the_next_save_take_what_a_killed_save_left(model, folder, monkeypatch):
    pytest.importorskip("compressed_tensors")

    def theirs(place):
        return transformers.AutoModelForCausalLM.from_pretrained(place)(tokens()).logits

    old = theirs(folder)
    copies = killed_saves(model, folder, monkeypatch)
    new = theirs(folder)
    for left in copies[1::2]:
        assert torch.equal(theirs(left), new if visible(left) == visible(folder) else old)
        model.save_pretrained(left)
        assert contents(left) == contents(folder)


def test_a_save_over_relative_links_can_be_killed_or_fail(model, folder, monkeypatch, tmp_path_factory):
    """As in the hub's cache."""
    links = tmp_path_factory.mktemp("links")
    texts = {file.name: os.path.relpath(file, links) for file in folder.iterdir()}
    for name, text in texts.items():
        (links / name).symlink_to(text)

    def fail_after_the_switch(descriptor):
        if visible(links) != visible(folder) and not (links / "config.json").is_symlink():
            raise OSError("the disk is full")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="the disk is full"):
        patch.setattr(os, "fsync", fail_after_the_switch)
        model.save_pretrained(links)
    assert {link.name: os.readlink(link) for link in links.iterdir()} == texts

    for left in killed_saves(model, links, monkeypatch):
        assert visible(left) in (visible(folder), visible(links))


def test_a_killed_save_leaves_a_checkpoint_whose_file_has_another_name(model, tmp_path, monkeypatch):
    writers.write(tiny_model(), writers.gptq(), tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    either = logits(tmp_path), model(tokens()).logits
    for left in killed_saves(model, tmp_path, monkeypatch):
        assert any(map(logits(left).equal, either))


def test_old_files_that_cannot_be_put_back_are_kept(model, folder, has_links, monkeypatch):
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
