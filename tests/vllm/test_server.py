"""`vllm serve --quantization fusemm` on loopback, under load from OpenAI's client."""

import contextlib
import http.client
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import checkpoints
import engines
import psutil
import pytest

# The client deprecates plain completions, which need no chat template.
pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

HOST, AT_ONCE, MIB = "127.0.0.1", 64, 2**20
# Allocators round up, and the driver loads a library's kernels at their first use.
ALLOWED_GROWTH = {"tensors": 2 * MIB, "gpu": 48 * MIB, "host": 48 * MIB}


def write_tokenizer(folder):
    """A token is its number."""
    import tokenizers
    import transformers

    model = tokenizers.models.WordLevel({str(token): token for token in range(checkpoints.VOCABULARY)}, "0")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


class Server:
    def __init__(self, model, folder):
        with socket.create_server((HOST, 0)) as free:
            self.port = free.getsockname()[1]
        self.log = folder / "server.log"
        options = {
            "quantization": "fusemm",
            "host": HOST,
            "port": self.port,
            "served-model-name": "tiny",
            "max-num-seqs": AT_ONCE,
            "max-num-batched-tokens": 2048,
            "kv-cache-memory-bytes": 2**29,
            "gpu-memory-utilization": 0.01,
            "attention-backend": "FLASH_ATTN",
            "worker-extension-cls": "probe.Probe",
        }
        variables = os.environ | engines.environment(folder / "cache")
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).parent)]))
        variables["VLLM_SERVER_DEV_MODE"] = "1"  # For /collective_rpc.
        variables["FUSEMM_CACHE_DIR"] = str(folder / "kernels")  # Kernels from other tests would hide a compilation.
        del variables["VLLM_ENABLE_V1_MULTIPROCESSING"]
        command = [
            sys.executable,
            "-m",
            "vllm.entrypoints.cli.main",
            "serve",
            str(model),
            "--disable-uvicorn-access-log",
        ]
        command += [f"--{name}={value}" for name, value in options.items()]
        with self.log.open("w") as log:
            self._process = subprocess.Popen(command, env=variables, stdout=log, stderr=log, start_new_session=True)

    def _ask(self, method, path, body=None):
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=60)) as connection:
            connection.request(method, path, body)
            response = connection.getresponse()
            assert response.status == 200
            return response.read()

    def wait_until_ready(self):
        for _ in range(engines.PATIENCE):
            assert self._process.poll() is None, "the server ended during start-up"
            with contextlib.suppress(ConnectionError):
                return self._ask("GET", "/health")
            time.sleep(1)
        pytest.fail("the server did not start")

    def state(self):
        (state,) = json.loads(self._ask("POST", "/collective_rpc", json.dumps({"method": "fusemm_probe"})))["results"]
        front_end = psutil.Process(self._process.pid)
        return state | {"host": sum(each.memory_info().rss for each in (front_end, *front_end.children(True)))}

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        print(self.log.read_text())


def complete(client, seed):
    """Prompts have 1 to 1,900 tokens, most of them few. Some requests sample, and some stream."""
    chance = random.Random(seed)
    length, new = round(1900 ** chance.random()), chance.randint(1, 64)
    request = {
        "model": "tiny",
        "prompt": " ".join(str(chance.randrange(3, checkpoints.VOCABULARY)) for _ in range(length)),
        "max_tokens": new,
        "temperature": chance.choice([0, 0.8]),
        "logprobs": 1,
        "extra_body": {"ignore_eos": True},
    }
    if chance.random() < 0.25:
        parts = list(client.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    else:
        parts = [client.completions.create(**request)]
    assert (parts[-1].usage.prompt_tokens, parts[-1].usage.completion_tokens) == (length, new)
    chosen = [value for part in parts for choice in part.choices for value in choice.logprobs.token_logprobs]
    assert len(chosen) == new and all(-30 < value <= 0 for value in chosen)


def load(server, seeds):
    import openai

    url, direct = f"http://{HOST}:{server.port}/v1", openai.DefaultHttpxClient(trust_env=False)
    with (
        openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=120, http_client=direct) as client,
        ThreadPoolExecutor(AT_ONCE) as pool,
    ):
        list(pool.map(lambda seed: complete(client, seed), seeds))


@pytest.mark.parametrize(("model", "form", "layers"), [("dense", "gptq", 8), ("moe", "fp8_block", 6)])
def test_a_thousand_requests_bring_no_error_compilation_or_growth(report, tmp_path, model, form, layers):
    folder = checkpoints.write(tmp_path / "model", model, form).folder
    write_tokenizer(folder)
    with contextlib.closing(Server(folder, tmp_path)) as server:
        server.wait_until_ready()
        started = server.state()
        load(server, range(-4 * AT_ONCE, 0))
        settled = server.state()
        load(server, range(1000))
        ended = server.state()

    log = server.log.read_text()
    report(re.search(r"fusemm: \d+ kernels.*", log)[0])
    growth = {name: ended[name] - settled[name] for name in ALLOWED_GROWTH}
    report(", ".join(f"{name} {settled[name] / MIB:.1f} {growth[name] / MIB:+.1f} MiB" for name in growth))
    assert started["layers"] == layers
    assert ended["compilations"] == started["compilations"] > 0
    assert not {name: size for name, size in growth.items() if size > ALLOWED_GROWTH[name]}
