"""Whole engines on a GPU. Distances are in nats; between unrelated models they would be about 2.4.

"Exact" is vLLM in float16 on the dequantized weights. It rounds 8 times as finely as bfloat16, and quantizes nothing.
"""

import contextlib
import dataclasses
import itertools
import json
import os
from collections import Counter
from functools import cache, partial
from importlib.metadata import version
from unittest import mock

import checkpoints
import engines
import pytest
import torch
from checkpoints import rounds_inputs
from safetensors.torch import save_file
from scoring import distance, prompts, score, score_in_transformers, worst_distance

pytestmark = pytest.mark.usefixtures("gpu")

PHASES = "prefill", "decode"
AS_ACCURATE = 1.3  # Allows for the noise in a median of a few hundred positions.
AS_CLOSE = AS_ACCURATE * 2**0.5  # Two runs with independent errors differ by this much more than each errs.
OUTLIER = 4  # For the worst position, in a model without experts.
LAYERS = {
    "dense": Counter(qkv_proj=2, o_proj=2, gate_up_proj=2, down_proj=2),
    "moe": Counter(qkv_proj=2, o_proj=2, experts=2),
    "gpt_oss": Counter(experts=2),
    "deepseek": Counter(q_proj=2, o_proj=2, gate_up_proj=2, down_proj=2),
}
READS_ACTIVATION_ORDER = version("vllm").startswith("0.26.")
ROUNDS_INT8_EXPERTS = not version("vllm").startswith("0.26.")  # It passes over their dynamic input_activations.


class Bench:
    """One pytest process's checkpoints and engines."""

    def __init__(self, folders):
        self._folders = folders
        self.child = engines.Child(folders.mktemp("cache"))
        self.checkpoint, self.exact, self.eager = map(cache, (self._checkpoint, self._exact, self._eager))

    def _checkpoint(self, model, form):
        return checkpoints.write(self._folders.mktemp(f"{model}-{form}-"), model, form)

    def _exact(self, model, form):
        return self.dequantized(self.checkpoint(model, form), torch.float16)

    def _eager(self, model, form):
        return self.fusemm(model, form)

    def dequantized(self, checkpoint, dtype):
        folder = checkpoint.dequantized(self._folders.mktemp("plain"), dtype).folder
        has_half_sinks = checkpoint.config["model_type"] == "gpt_oss" and dtype == torch.float16
        arguments = {"attention_backend": "TRITON_ATTN"} if has_half_sinks else {}  # FlashAttention's are bfloat16.
        return self.child.run(score, folder, **arguments).result

    def fusemm(self, model, form, task=score, *, layers=None, cache=None, **arguments):
        """With a folder for vLLM's `cache`, the model passes through torch.compile."""
        start = partial(engines.run_alone, cache, enforce_eager=False) if cache else self.child.run
        run = start(task, self.checkpoint(model, form).folder, quantization="fusemm", **arguments)
        assert run.on_fusemm == (layers or LAYERS.get(model, LAYERS["dense"])), f"vLLM kept {dict(run.on_vllm)}"
        assert run.compilations == 0
        return run


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    bench = Bench(tmp_path_factory)
    with contextlib.closing(bench.child):
        yield bench


@pytest.fixture
def assert_like_eager(bench, report):
    def check(scores, model, form, phases=PHASES):
        eager, exact = bench.eager(model, form).result, bench.exact(model, form)
        for phase in phases:
            error, eager_error = distance(scores, exact, phase), distance(eager, exact, phase)
            apart = distance(scores, eager, phase)
            report(f"{phase}: to exact {error:.4f}, to eager {apart:.4f}, eager to exact {eager_error:.4f}")
            assert error <= AS_ACCURATE * eager_error and apart <= AS_CLOSE * eager_error
            if model == "dense":
                assert worst_distance(scores, exact, phase) <= OUTLIER * worst_distance(eager, exact, phase)

    return check


def graphs(mode):
    return {"cudagraph_mode": mode, "cudagraph_capture_sizes": [1, 4, 16, 24]}


def scheme(name):
    return {"additional_config": {"fusemm": {"scheme": name}}}


# The longest test comes first, so that it does not end a parallel run alone.
def test_the_compile_cache_serves_a_second_start_but_not_another_scheme(bench, report, tmp_path):
    start = partial(bench.fusemm, "dense", "bf16", cache=tmp_path, compilation_config=graphs("FULL_AND_PIECEWISE"))
    runs = first, second, other = [start(**scheme(name)) for name in ("fp8", "fp8", "int4")]
    compiled_and_loaded = [(run.counters["num_aot_compiles"], run.counters["num_aot_artifacts_loaded"]) for run in runs]
    assert compiled_and_loaded == [(1, 0), (0, 1), (1, 0)]
    eager = bench.fusemm("dense", "bf16", **scheme("int4"))
    for phase in PHASES:
        pairs = (first, second), (other, eager), (first, other)
        restart, compiling, schemes = (distance(a.result, b.result, phase) for a, b in pairs)
        report(f"{phase}: two starts {restart:.4f}, int4 to its eager run {compiling:.4f}, fp8 to int4 {schemes:.4f}")
        assert max(restart, compiling) < schemes / 3


def log_probabilities_in_three_ways(llm):
    """Of the tokens that each prompt generates: in one batch, alone, and when they are a part of the prompt."""
    from vllm import SamplingParams

    def generate(requests, **more):
        return llm.generate(requests, SamplingParams(temperature=0, detokenize=False, **more), use_tqdm=False)

    def decoded(requests):
        outputs = [result.outputs[0] for result in generate(requests, max_tokens=6, ignore_eos=True, logprobs=0)]
        return [
            [(token, step[token].logprob) for token, step in zip(each.token_ids, each.logprobs, strict=True)]
            for each in outputs
        ]

    together, alone = decoded(prompts()), [decoded([prompt])[0] for prompt in prompts()]
    texts = [
        prompt["prompt_token_ids"] + [token for token, _ in new]
        for prompt, new in zip(prompts(), together, strict=True)
    ]
    results = generate([{"prompt_token_ids": text} for text in texts], max_tokens=1, prompt_logprobs=0)
    prefilled = [
        [(token, step[token].logprob) for token, step in zip(text[-6:], result.prompt_logprobs[-6:], strict=True)]
        for text, result in zip(texts, results, strict=True)
    ]
    return together, alone, prefilled


@pytest.mark.parametrize(("model", "form"), [("dense", "ct_int4"), ("moe", "fp8_block")])
def test_batch_invariance(bench, tmp_path, monkeypatch, model, form):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")  # vLLM cannot turn it off again, so the engine gets a new process.
    folder = bench.checkpoint(model, form).folder
    run = engines.run_alone(tmp_path, log_probabilities_in_three_ways, folder, quantization="fusemm")
    assert (run.on_fusemm, run.compilations) == (LAYERS[model], 0)
    together, alone, prefilled = run.result
    assert together == alone == prefilled


def score_and_list_launches(llm):
    """Also gives, for batches of 1 and 16, the launches from one layer's attention to that of the next."""
    from vllm import SamplingParams

    scores, launches = score(llm), {}
    greedy = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, detokenize=False)
    for batch in 1, 16:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            llm.generate([{"prompt_token_ids": [5, 6, 7]}] * batch, greedy, use_tqdm=False)
            torch.cuda.synchronize()
        events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
        names = [event.name for event in sorted(events, key=lambda event: event.time_range.start)]
        ours = [place for place, name in enumerate(names) if name.startswith("fusemm_attention")]
        # The model has two layers. A copy on another of vLLM's streams may fall into any one step.
        steps = [names[first:second] for first, second in zip(ours[::2], ours[1::2], strict=False)]
        launches[batch] = min(steps, key=len, default=names)
    return scores, launches


@pytest.mark.parametrize("form", ["ct_int4", "ct_fp8", "fp8_block"])
def test_a_fused_layer_decodes_in_five_launches(bench, report, tmp_path, form):
    config = graphs("FULL_AND_PIECEWISE")
    run = bench.fusemm("dense", form, score_and_list_launches, cache=tmp_path, compilation_config=config)
    scores, launches = run.result
    exact = score_in_transformers(bench.checkpoint("dense", form).dequantized(tmp_path / "plain", torch.float32).folder)
    errors = [(distance(scores, exact, phase), worst_distance(scores, exact, phase)) for phase in PHASES]
    report(f"to float32, the median and the worst position of each phase: {errors}")
    for batch, names in launches.items():
        report(f"batch {batch}: {len(names)} launches: {', '.join(name[:40] for name in names[:20])}")
    bound = 0.3 if rounds_inputs(form) else 0.05
    assert run.fused == 2 and all(median < bound and worst < OUTLIER * bound for median, worst in errors)
    assert {batch: len(names) for batch, names in launches.items()} == {1: 5, 16: 5}


@pytest.mark.parametrize("form", ["ct_int4", "fp8_block"])
def test_a_layer_with_experts_decodes_in_seven_launches(bench, report, tmp_path, form):
    config = graphs("FULL_AND_PIECEWISE")
    run = bench.fusemm("moe", form, score_and_list_launches, cache=tmp_path, compilation_config=config)
    scores, launches = run.result
    exact = score_in_transformers(bench.checkpoint("moe", form).dequantized(tmp_path / "plain", torch.float32).folder)
    errors = [distance(scores, exact, phase) for phase in PHASES]
    report(f"to float32, the median position of each phase: {errors}")
    for batch, names in launches.items():
        report(f"batch {batch}: {len(names)} launches: {', '.join(name[:40] for name in names[:20])}")
    assert run.fused == 2 and max(errors) < (0.3 if rounds_inputs(form) else 0.05)
    assert {batch: len(names) for batch, names in launches.items()} == {1: 7, 16: 7}


@pytest.mark.parametrize(
    ("model", "form", "cache_type"),
    [("qwen3", "ct_int4", "fp8"), ("gemma3", "ct_int4", "auto"), ("moe", "ct_fp8", "auto")],
)
def test_fused_layers_are_as_accurate_as_vllms(bench, report, tmp_path, model, form, cache_type):
    """In 0.26.0, a model with experts has the older model runner, so that one gets CUDA graphs too."""
    start = partial(bench.fusemm, model, form, kv_cache_dtype=cache_type)
    compiled = {"cache": tmp_path, "compilation_config": graphs("FULL_AND_PIECEWISE")} if model == "moe" else {}
    fused, unfused = start(**compiled), start(additional_config={"fusemm": {"fuse": False}})
    assert (fused.fused, unfused.fused) == (2, 0)
    exact = score_in_transformers(bench.checkpoint(model, form).dequantized(tmp_path / "plain", torch.float32).folder)
    for phase in PHASES:
        ours, theirs = (distance(run.result, exact, phase) for run in (fused, unfused))
        our_worst, their_worst = (worst_distance(run.result, exact, phase) for run in (fused, unfused))
        report(f"{phase}: to float32, fused {ours:.4f} ({our_worst:.4f}), unfused {theirs:.4f} ({their_worst:.4f})")
        assert ours <= AS_ACCURATE * theirs < 0.5 and (model == "moe" or our_worst <= OUTLIER * their_worst)


def score_and_name_gpu(llm):
    from fusemm.vllm._gpu import gpu_capability

    return score(llm), gpu_capability()


@pytest.mark.parametrize(("model", "form"), [("dense", "fp8_static"), ("moe", "fp8_block")])
def test_fp8_inputs_are_rounded_only_for_fp8_tensor_cores(bench, report, tmp_path, model, form):
    run = bench.fusemm(model, form, score_and_name_gpu)
    scores, capability = run.result
    exact = score_in_transformers(bench.checkpoint(model, form).dequantized(tmp_path / "plain", torch.float32).folder)
    errors = [distance(scores, exact, phase) for phase in PHASES]
    report(f"sm_{capability}: to float32, the median position of each phase: {errors}")
    assert run.fused == 2 and max(errors) < (0.3 if capability >= 89 else 0.05)


def score_and_watch_attention(llm):
    """Also counts the launches of our attention, and the calls whose requests differ in their numbers of tokens."""
    from fusemm.vllm import _decoding

    decode_attention, uneven = _decoding.decode_attention, []

    def watch(*arguments, query_starts=None, **options):
        if query_starts is not None:
            uneven.append(len(query_starts.diff().unique()) > 1)
        return decode_attention(*arguments, query_starts=query_starts, **options)

    with (
        mock.patch.object(_decoding, "decode_attention", watch),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler,
    ):
        scores = score(llm)
        torch.cuda.synchronize()
    return scores, sum(event.name.startswith("fusemm_attention") for event in profiler.events()), sum(uneven)


NGRAMS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
DECODING = {
    "sinks": ("gpt_oss", "mxfp4", {}),
    "speculation": ("dense", "ct_int4", {"speculative_config": NGRAMS}),
    "latent": ("deepseek", "ct_int4", {"attention_backend": "FLASH_ATTN_MLA"}),
    "latent_fp8": ("deepseek", "ct_int4", {"attention_backend": "FLASHMLA", "kv_cache_dtype": "fp8"}),
}


@pytest.mark.parametrize("case", DECODING)
def test_decode_attention_is_as_accurate_as_vllms(bench, report, tmp_path, case):
    """Ours runs in CUDA graphs, which without torch.compile take little time to make."""
    model, form, arguments = DECODING[case]
    whole = {"mode": 0} | graphs("FULL_DECODE_ONLY")
    run = bench.fusemm(
        model, form, score_and_watch_attention, enforce_eager=False, compilation_config=whole, **arguments
    )
    ours, launches, uneven = run.result
    report(f"{launches} launches of attention, of which {uneven} with different numbers of tokens")
    assert launches > 0 and run.counters["num_cudagraph_captured"] > 0 and (uneven > 0) == (case == "speculation")
    exact = score_in_transformers(bench.checkpoint(model, form).dequantized(tmp_path / "plain", torch.float32).folder)
    our_error, our_worst = distance(ours, exact, "decode"), worst_distance(ours, exact, "decode")
    report(f"to float32, ours {our_error:.4f} ({our_worst:.4f})")
    theirs = bench.fusemm(model, form, additional_config={"fusemm": {"fuse": False}}, **arguments).result
    their_error, their_worst = distance(theirs, exact, "decode"), worst_distance(theirs, exact, "decode")
    report(f"to float32, vLLM's attention {their_error:.4f} ({their_worst:.4f})")
    assert our_error <= AS_ACCURATE * their_error < 0.5 and (model == "gpt_oss" or our_worst <= OUTLIER * their_worst)


def vllm_kernels(model, form):
    """The arguments of a run for each of vLLM's kernels that is compared."""
    if form == "gptq_asymmetric" or (form == "gptq_ordered" and not READS_ACTIVATION_ORDER):
        return []
    if form == "ct_int8":
        return [{}, {"linear_backend": "triton"}]
    if form == "ct_e4m3_weights":
        return [{}] if model == "dense" else []  # 0.26.0 has none for such experts.
    if "fp4" in form:
        return [{"linear_backend": "marlin", "moe_backend": "marlin"}]  # Others may round FP4's inputs.
    if "fp8" not in form:
        return [{}, {"linear_backend": "marlin"}] if model == "dense" else [{}]
    return [{}, {"linear_backend": "triton" if form == "fp8_block" else "torch", "moe_backend": "triton"}]


def format_cases():
    """`-k marlin` selects the cases that wait for the driver to compile Marlin."""
    for model, form in *itertools.product(checkpoints.MODELS, checkpoints.FORMATS), ("gpt_oss", "mxfp4"):
        if form != "bf16":
            needs_marlin = not rounds_inputs(form) and vllm_kernels(model, form)
            yield pytest.param(model, form, id=f"{model}-{form}" + ("-marlin" if needs_marlin else ""))


@pytest.mark.parametrize(("model", "form"), list(format_cases()))
def test_log_probabilities_match_vllms_as_closely_as_its_own_do(bench, report, model, form):
    """Two of vLLM's kernels may round at the same places and agree to the bit, so its exact run also counts."""
    layers = LAYERS[model]
    if (model, form) == ("moe", "gptq_ordered"):
        if not READS_ACTIVATION_ORDER:
            pytest.skip("neither this vLLM nor fusemm runs experts with an activation order")
        layers = layers - Counter(experts=2)
    ours, exact = bench.fusemm(model, form, layers=layers).result, bench.exact(model, form)
    for phase in PHASES:  # Wrong results need not wait for vLLM's kernels.
        assert distance(ours, exact, phase) < (0.3 if rounds_inputs(form) else 0.05)

    checkpoint, theirs = bench.checkpoint(model, form), {}
    for name, arguments in zip(("first", "second"), vllm_kernels(model, form), strict=False):
        run = bench.child.run(score, checkpoint.folder, **arguments)
        assert not run.on_fusemm
        report(f"{name}: {', '.join(sorted(run.vllm_kernels))}")
        theirs[name] = run.result
    theirs = theirs or {"bfloat16": bench.dequantized(checkpoint, torch.bfloat16)}
    assert not shortfalls(report, model, form, ours, theirs | {"exact": exact})


@pytest.mark.parametrize(
    ("model", "form"),
    [
        ("gpt_oss", "mxfp4"),
        ("moe", "modelopt_nvfp4"),
        ("dense", "ct_nvfp4"),
        ("dense", "ct_mxfp4"),
        ("dense", "gptq_8_bits"),
    ],
)
def test_weights_alone_are_as_accurate_as_bfloat16(bench, report, model, form):
    """It need not wait for Marlin."""
    ours, exact = bench.eager(model, form).result, bench.exact(model, form)
    theirs = {"bfloat16": bench.dequantized(bench.checkpoint(model, form), torch.bfloat16), "exact": exact}
    assert not shortfalls(report, model, form, ours, theirs)


def shortfalls(report, model, form, ours, theirs):
    verdicts, exact = [], theirs["exact"]
    for phase in PHASES:
        to_ours = {name: distance(ours, scores, phase) for name, scores in theirs.items()}
        among = {(a, b): distance(theirs[a], theirs[b], phase) for a, b in itertools.combinations(theirs, 2)}
        figures = {("fusemm", name): value for name, value in to_ours.items()} | among
        report(f"{phase}: " + ", ".join(f"{a}/{b} {value:.4f}" for (a, b), value in figures.items()))
        their_error = max(value for pair, value in among.items() if "exact" in pair)
        their_worst = max(worst_distance(scores, exact, phase) for scores in theirs.values())
        checks = {
            "as close": max(to_ours.values()) <= AS_CLOSE * max(among.values()),
            "as accurate": to_ours["exact"] <= AS_ACCURATE * their_error,
            "without outliers": model != "dense" or worst_distance(ours, exact, phase) <= OUTLIER * their_worst,
        }
        if (model, form) == ("moe", "ct_int8") and not ROUNDS_INT8_EXPERTS:
            del checks["as accurate"]
        verdicts += [f"the {phase} is not {check}" for check, holds in checks.items() if not holds]
    return verdicts


@pytest.mark.parametrize("mode", ["PIECEWISE", "FULL"])
@pytest.mark.parametrize(("model", "form"), [("dense", "gptq"), ("moe", "fp8_block"), ("gpt_oss", "mxfp4")])
def test_torch_compile_and_cuda_graphs(bench, assert_like_eager, tmp_path, model, form, mode):
    run = bench.fusemm(model, form, cache=tmp_path, compilation_config=graphs(mode))
    assert run.counters["num_backend_compilations"] > 0 and run.counters["num_cudagraph_captured"] > 0
    assert_like_eager(run.result, model, form)


@pytest.mark.parametrize("model", checkpoints.MODELS)
@pytest.mark.parametrize(
    ("name", "form"), [("int4", "ct_int4_asymmetric"), ("fp8", "ct_fp8"), ("fp8-block", "fp8_block")]
)
def test_a_16_bit_checkpoint_loses_as_much_as_one_quantized_beforehand(bench, report, model, name, form):
    ours, original = bench.fusemm(model, "bf16", **scheme(name)).result, bench.exact(model, "bf16")
    is_int4 = name == "int4"  # Then the weights make the loss, whatever the kernel.
    theirs = (
        bench.exact(model, form) if is_int4 else bench.child.run(score, bench.checkpoint(model, form).folder).result
    )
    for phase in PHASES:
        our_loss, their_loss = distance(ours, original, phase), distance(theirs, original, phase)
        report(f"{phase}: to the original, fusemm {our_loss:.4f}, vLLM on {form} {their_loss:.4f}")
        assert their_loss / 2 <= our_loss <= AS_ACCURATE * their_loss


@pytest.mark.parametrize(("model", "form"), [("dense", "awq"), ("moe", "ct_fp8")])
def test_float16(bench, report, model, form):
    half, exact = bench.fusemm(model, form, dtype="float16").result, bench.exact(model, form)
    for phase in PHASES:
        error, usual = distance(half, exact, phase), distance(bench.eager(model, form).result, exact, phase)
        report(f"{phase}: to exact, float16 {error:.4f}, bfloat16 {usual:.4f}")
        assert error <= (AS_ACCURATE if "fp8" in form else 0.5) * usual


def score_twice(llm):
    return score(llm), score(llm, prefill=False)  # A request for the prompt's log-probabilities skips the cache.


@pytest.mark.parametrize(("model", "form"), [("dense", "ct_fp8"), ("moe", "ct_int4")])
def test_chunked_prefill_and_prefix_caching(bench, assert_like_eager, model, form):
    cold, warm = bench.fusemm(model, form, score_twice, max_num_batched_tokens=48, enable_prefix_caching=True).result
    assert cold.cached_tokens == 0 and warm.cached_tokens > 200
    assert_like_eager(cold, model, form)
    assert_like_eager(warm, model, form, ["decode"])


def write_adapter(folder, checkpoint, rank=8):
    """As PEFT does, for every projection. Returns the checkpoint with the adapter merged into its weights."""
    tensors, merged = {}, dict(checkpoint.weights)
    layers = [key.removesuffix(".weight") for key in merged if key.endswith("_proj.weight")]
    for layer in layers:
        rows, columns = merged[f"{layer}.weight"].shape
        down, up = (torch.randn(rank, columns) / columns**0.5).bfloat16(), (torch.randn(rows, rank) / 10).bfloat16()
        tensors |= {f"base_model.model.{layer}.lora_A.weight": down, f"base_model.model.{layer}.lora_B.weight": up}
        merged[f"{layer}.weight"] = merged[f"{layer}.weight"] + up.float() @ down.float()
    targets = sorted({layer.rpartition(".")[2] for layer in layers})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return dataclasses.replace(checkpoint, weights=merged)


def score_with_and_without(adapter, llm):
    from vllm.lora.request import LoRARequest

    return score(llm, lora_request=LoRARequest("adapter", 1, str(adapter))), score(llm)


def test_a_lora_adapter(bench, report, assert_like_eager, tmp_path):
    merged = write_adapter(tmp_path, bench.checkpoint("dense", "gptq"))
    task = partial(score_with_and_without, tmp_path)
    adapted, base = bench.fusemm("dense", "gptq", task, enable_lora=True, max_lora_rank=8).result
    assert_like_eager(base, "dense", "gptq")
    exact = bench.dequantized(merged, torch.float16)
    for phase in PHASES:
        error, effect = distance(adapted, exact, phase), distance(adapted, base, phase)
        usual = distance(base, bench.exact("dense", "gptq"), phase)
        report(f"{phase}: to exact merged weights {error:.4f}, the adapter's effect {effect:.4f}")
        assert error <= 2 * usual and effect > 10 * usual  # An adapter adds roundings of its own.


def score_and_speculate(llm):
    """Also gives the share of drafted tokens that are accepted, on the fixed tokens and then on the model's own."""
    from vllm import SamplingParams

    def counts():
        values = {metric.name: metric for metric in llm.get_metrics()}
        return [values[f"vllm:spec_decode_num_{kind}_tokens"].value for kind in ("accepted", "draft")]

    scores = score(llm)
    accepted, drafted = counts()
    llm.generate(prompts(), SamplingParams(temperature=0, max_tokens=24, ignore_eos=True), use_tqdm=False)
    all_accepted, all_drafted = counts()
    return scores, accepted / drafted, (all_accepted - accepted) / max(all_drafted - drafted, 1)


def test_speculation_by_ngrams(bench, report, assert_like_eager):
    run = bench.fusemm("dense", "ct_int4", score_and_speculate, speculative_config=NGRAMS, disable_log_stats=False)
    scores, accepted, _ = run.result
    report(f"accepted {accepted:.0%}")
    assert accepted > 0.5  # The fixed tokens repeat.
    assert_like_eager(scores, "dense", "ct_int4")


def test_speculation_by_a_draft_model(bench, report, assert_like_eager, tmp_path):
    draft = bench.checkpoint("dense", "ct_fp8").folder  # Of the same model, so it is mostly right.
    config = {"method": "draft_model", "model": str(draft), "quantization": "fusemm", "num_speculative_tokens": 2}
    scores, _, accepted = bench.fusemm(
        "dense",
        "ct_int4",
        score_and_speculate,
        layers=LAYERS["dense"] + LAYERS["dense"],
        cache=tmp_path,
        compilation_config=graphs("FULL_AND_PIECEWISE"),
        speculative_config=config,
        disable_log_stats=False,
    ).result
    report(f"accepted {accepted:.0%}")
    assert accepted > 0.2
    assert_like_eager(scores, "dense", "ct_int4")


ANSWERS = {
    "What is the capital of France?": "Paris",
    "What is the capital of Japan?": "Tokyo",
    "Who wrote Romeo and Juliet?": "Shakespeare",
}


def answer(llm):
    from vllm import SamplingParams

    chats = [[{"role": "user", "content": question}] for question in ANSWERS]
    results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=40), use_tqdm=False)
    return [result.outputs[0].text for result in results]


def test_a_pretrained_model_gives_sensible_text(bench, report):
    from huggingface_hub import snapshot_download

    name = os.environ.get("FUSEMM_TEST_CHAT_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    try:
        folder = name if os.path.isdir(name) else snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")
    run = bench.child.run(answer, folder, quantization="fusemm", skip_tokenizer_init=False)
    for text in run.result:
        report(repr(text))
    assert run.on_fusemm and not run.on_vllm and run.compilations == 0
    assert all(word in text for word, text in zip(ANSWERS.values(), run.result, strict=True))
