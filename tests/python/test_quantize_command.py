"""`fusemm quantize` writes what `from_pretrained` and `save_pretrained` would, or else leaves the folder alone."""

import json
import resource
import sys
import weakref

import huggingface_hub
import pytest
import torch
from checkpoint_writers import edit_tensor
from fusemm import __main__ as command
from fusemm.torch import FusemmConfig, from_pretrained, quantize
from fusemm.torch._models import loading
from fusemm.torch._models.offline import original
from fusemm.torch._models.saving import shards
from fusemm.torch._ops.schemes import SCHEMES
from safetensors.torch import load_file
from test_architectures import build, edit_config
from tiny_models import on_hub, tiny_model

pytestmark = pytest.mark.filterwarnings("always:Only fusemm will load")
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def model(tmp_path, capsys):
    tiny_model(num_hidden_layers=2).save_pretrained(tmp_path / "model")
    capsys.readouterr()
    return tmp_path / "model"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


def run(model, output, *words, scheme="int8"):
    return command.quantize([str(model), "--scheme", scheme, "--output", str(output), *words])


def described(tensors):
    return {
        key: (x.dtype, x.shape, x.cpu().flatten().view(torch.uint8).numpy().tobytes()) for key, x in tensors.items()
    }


def tensors_in(folder):
    return described({key: x for file in folder.glob("*.safetensors") for key, x in load_file(file).items()})


def files_in(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{name} of {folder.name}")


CASES = {
    "tied": ("qwen2", "int4", "--group-size 32 --skip o_proj", {"group_size": 32, "skip": ["o_proj"]}),
    "head": ("qwen2", "nvfp4", "--head int8 --dtype float16", {"head": "int8", "dtype": torch.float16}),
    "experts": ("mixtral", "fp8", "", {}),
    "own form": ("gpt2", "mxfp4", "", {}),
    "towers": ("Mistral3ForConditionalGeneration", "fp8-weights", "--towers", {"towers": True}),
    "encoder and decoder": ("T5ForConditionalGeneration", "int8", "--dtype float16", {"dtype": torch.float16}),
    "classifier": ("LlamaForSequenceClassification", "int8", "", {}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_writes_what_save_pretrained_does(case, device, tmp_path, output, capsys, recwarn):
    name, scheme, words, options = CASES[case]
    model, saved = tmp_path / "model", tmp_path / "saved"
    (tiny_model(name) if name.islower() else build(name)).save_pretrained(model)
    from_pretrained(model, scheme=scheme, device=device, warm_up=0, **options).save_pretrained(saved)
    assert run(model, output, "--device", device, *words.split(), scheme=scheme) == 0
    assert tensors_in(output) == tensors_in(saved)
    assert files_in(output).keys() == files_in(saved).keys()
    assert json.loads((output / "config.json").read_text()) == json.loads((saved / "config.json").read_text())
    assert ("fusemm: warning: Only fusemm will load" in capsys.readouterr().err) == (case == "own form")


@pytest.mark.parametrize("factor", [1, 2])
def test_a_tied_head_that_is_stored_too_is_kept_only_if_it_differs(factor, model, output):
    embedding = load_file(model / "model.safetensors")["model.embed_tokens.weight"].clone()
    edit_tensor(model, "lm_head.weight", lambda _: embedding * factor)
    edit_config(model, tie_word_embeddings=True)
    assert run(model, output) == 0 and ("lm_head.weight" in tensors_in(output)) == (factor != 1)
    assert torch.equal(from_pretrained(output, device="cpu").lm_head.weight, (embedding * factor).bfloat16())


def test_shards_load_as_the_model_that_was_quantized_in_memory(model, output, device, capsys):
    """With fp8-block, layers that are merged for a kernel repeat their scales, and the folder does not."""
    assert run(model, output, "--max-shard-size", "20KB", "--device", device, scheme="fp8-block") == 0
    printed, files = capsys.readouterr(), list(output.glob("model-0000?-of-0000?.safetensors"))
    assert len(files) > 2 and all(sum(x.nbytes for x in load_file(file).values()) <= 20_000 for file in files)
    assert {file.stat().st_mode for file in files} == {(output / "config.json").stat().st_mode}
    before, after = (model / "model.safetensors").stat().st_size, sum(file.stat().st_size for file in files)
    sizes = f"from {before / 1000:.0f}kB to {after / 1000:.0f}kB"
    assert printed.out == f"Wrote {output}: 14 layers in fp8-block, as fusemm, {sizes}\n"
    assert "Quantizing: 100%" in printed.err and printed.err.endswith("Writing: 100%\n")
    expected = from_pretrained(model, scheme="fp8-block", device=device, warm_up=0).state_dict()
    assert described(from_pretrained(output, device=device, warm_up=0).state_dict()) == described(expected)


def test_a_terminal_gets_a_bar_unless_it_is_quiet(model, output, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert run(model, output, "--quiet") == 0 and capsys.readouterr() == ("", "")
    assert run(model, output) == 0 and "\rQuantizing:   0%|" in capsys.readouterr().err


def test_each_layer_is_let_go_before_the_next(model, output, monkeypatch):
    codes, plain = [], original.Original.rounded

    def rounded(self, name):
        assert not any(earlier() is not None for earlier in codes)
        layers = plain(self, name)
        codes.append(weakref.ref(layers[name].weight.codes))
        return layers

    monkeypatch.setattr(original.Original, "rounded", rounded)
    assert run(model, output) == 0 and len(codes) == 14


def test_a_file_that_is_too_large_to_map_is_read(model, output, tmp_path, monkeypatch):
    plain, refused = torch.UntypedStorage.from_file, []

    def from_file(name, *args, **options):
        if str(name).startswith(str(model)):
            refused.append(name)
            raise RuntimeError("unable to mmap")
        return plain(name, *args, **options)

    assert run(model, tmp_path / "mapped") == 0
    monkeypatch.setattr(torch.UntypedStorage, "from_file", from_file)
    assert run(model, output) == 0 and refused and files_in(output) == files_in(tmp_path / "mapped")


def test_only_what_serving_needs_is_copied_and_an_earlier_models_files_go(model, output):
    wanted = ["tokenizer.json", "spiece.model", "preprocessor_config.json", "chat_template.jinja", "LICENSE"]
    wanted += ["LICENSE-MODEL", "Notice.txt", "additional_chat_templates/tools.jinja"]
    put(model, *wanted, "tokenizer.py", "license.py", "tokenizer.pkl", "pytorch_model.bin", "a.gguf", "onnx/vocab.json")
    put(output, "config.json", "notes.txt", "vocab.json", "quantize_config.json", "model-00001-of-00002.safetensors")
    put(output, "additional_chat_templates/old.jinja")
    before = files_in(model)
    assert run(model, output) == 0 and files_in(model) == before
    files, written = files_in(output), {"config.json", "model.safetensors", "additional_chat_templates"}
    assert files.keys() == {*wanted, *written, "generation_config.json", "notes.txt"}
    assert all(files[name] == before[name] for name in (*wanted, "generation_config.json"))


def test_the_hub_is_asked_only_for_what_is_needed(tmp_path, output, monkeypatch):
    remote, (snapshot, _) = tmp_path / "remote", on_hub(tmp_path / "cache")
    tiny_model().save_pretrained(remote, max_shard_size="100KB")
    put(remote, "tokenizer.json", "LICENSE")
    needed, revisions = files_in(remote), []
    put(remote, "consolidated.safetensors", "pytorch_model.bin", "modeling.py")
    snapshot.mkdir(parents=True)

    def download(name, allow_patterns, revision):
        revisions.append(revision)
        for file in huggingface_hub.utils.filter_repo_objects(files_in(remote), allow_patterns=allow_patterns):
            (snapshot / file).write_bytes((remote / file).read_bytes())
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert run("someone/model", output, "--revision", "v2") == 0
    assert files_in(snapshot) == needed and {"tokenizer.json", "LICENSE"} < files_in(output).keys()
    assert revisions[0] == "v2" and set(revisions[1:]) == {snapshot.name}


def rename_weights(name):
    return lambda model: (model / "model.safetensors").rename(model / name)


REFUSALS = {
    "quantized already": (lambda model: quantize(tiny_model(), "int8").save_pretrained(model), ""),
    "is in the GGUF format": (rename_weights("model.gguf"), ""),
    "never pickles": (rename_weights("pytorch_model.bin"), ""),
    "describes an adapter": (lambda model: put(model, "adapter_config.json"), ""),
    f"{UP} holds NaN": (lambda model: edit_tensor(model, UP, lambda x: x * torch.nan), ""),
    "beyond the config's blocks": (lambda model: edit_config(model, num_hidden_layers=1), ""),
    "layers.2.input_layernorm.weight is missing": (lambda model: edit_config(model, num_hidden_layers=3), ""),
    "scheme is 'int3'": (None, "--scheme int3"),
    "'nothing', which matches no module": (None, "--skip nothing"),
    "--device is 'tpu'": (None, "--device tpu"),
    "--max-shard-size is 'big'": (None, "--max-shard-size big"),
    "--fast (see fusemm quantize --help)": (None, "--fast"),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_is_one_line_and_makes_no_folder(cause, model, output, capsys):
    spoil, words = REFUSALS[cause]
    if spoil:
        spoil(model)
    capsys.readouterr()
    assert run(model, output, "--quiet", *words.split()) == 1 and not output.exists()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("fusemm: ") and cause in line


def test_the_model_is_never_the_output(model, tmp_path, capsys):
    (tmp_path / "alias").symlink_to(model)
    (links := tmp_path / "links").mkdir()
    for file in model.iterdir():
        (links / file.name).symlink_to(file)
    before = files_in(model)
    for source, output in (model, model), (model, tmp_path / "alias"), (links, model):
        assert run(source, output) == 1 and "would destroy the model" in capsys.readouterr().err
    assert run(model, model / "config.json") == 1 and "must be a folder" in capsys.readouterr().err
    assert run(model / "model.safetensors", links) == 1 and "is a file" in capsys.readouterr().err
    assert files_in(model) == before


def test_a_failed_write_or_an_interrupt_leaves_the_folder_unchanged(model, output, capsys, monkeypatch):
    put(output, "config.json", "model.safetensors", "tokenizer.json")
    before, limits = files_in(output), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        status = run(model, output, "--quiet")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and capsys.readouterr().err.startswith(f"fusemm: cannot write {output}")
    assert files_in(output) == before

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(shards.Shards, "finish", interrupt)
    assert run(model, output, "--quiet") == 130 and capsys.readouterr().err == "fusemm: interrupted\n"
    assert files_in(output) == before


def test_a_missing_package_is_named(output, capsys, monkeypatch):
    monkeypatch.delattr(loading, "config")  # So that it is imported again.
    monkeypatch.delitem(sys.modules, FusemmConfig.__module__)
    monkeypatch.setitem(sys.modules, "transformers.utils.quantization_config", None)
    assert run(output, output) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert '"fusemm[models]"' in line and "import of transformers" in line


def test_the_help_lists_the_schemes():
    assert set(command._SCHEMES.replace(" or", ",").split(", ")) == set(SCHEMES)
