"""Prints the CPU time and the memory that planning and compiling take, by the number of layers. It needs no GPU."""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

HEAD = """HloModule layers
add { a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = add(a, b) }
ENTRY main {
  x0 = bf16[16,4096] parameter(0)
  zero = f32[] constant(0)"""
WEIGHTS_PER_LAYER = 3


def layer(i: int) -> str:
    """A norm, a gated 4-bit matmul, a bf16 matmul and a residual."""
    first = 1 + WEIGHTS_PER_LAYER * i
    return f"""
  codes{i} = s4[8192,4096] parameter({first})
  scales{i} = bf16[8192,32] parameter({first + 1})
  down{i} = bf16[4096,4096] parameter({first + 2})
  wide{i} = f32[16,4096] convert(x{i})
  squares{i} = multiply(wide{i}, wide{i})
  sums{i} = reduce(squares{i}, zero), dimensions={{1}}, to_apply=add
  factor{i} = rsqrt(sums{i})
  factors{i} = f32[16,4096] broadcast(factor{i}), dimensions={{0}}
  normed{i} = multiply(wide{i}, factors{i})
  tokens{i} = bf16[16,4096] convert(normed{i})
  numbers{i} = bf16[8192,4096] convert(codes{i})
  groups{i} = bf16[8192,32,128] broadcast(scales{i}), dimensions={{0,1}}
  spread{i} = bf16[8192,4096] reshape(groups{i})
  weights{i} = multiply(numbers{i}, spread{i})
  both{i} = dot(tokens{i}, weights{i}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}
  gate{i} = slice(both{i}), slice={{[0:16], [0:4096]}}
  up{i} = slice(both{i}), slice={{[0:16], [4096:8192]}}
  open{i} = logistic(gate{i})
  hidden{i} = multiply(open{i}, up{i})
  y{i} = dot(hidden{i}, down{i}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}
  x{i + 1} = add(x{i}, y{i})"""


def measure(fusemm: str, command: str, layers: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "layers.hlo")
        with program.open("w") as file:
            file.write(HEAD)
            file.writelines(map(layer, range(layers)))
            file.write("\n}\n")
        constants = [f"--constant={i + 1}" for i in range(WEIGHTS_PER_LAYER * layers)]
        process = subprocess.Popen(
            [fusemm, command, program, "--target=sm_90", *constants],
            stdout=subprocess.DEVNULL,
            env=os.environ | {"FUSEMM_CACHE_DIR": folder},
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit(f"fusemm {command} failed on {layers} layers")
    return f"{usage.ru_utime + usage.ru_stime:.2f} s, {usage.ru_maxrss // 1024} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fusemm", help="the command, such as build/fusemm")
    parser.add_argument("layers", type=int, nargs="*", default=[100, 1000, 10000])
    arguments = parser.parse_args()
    for layers in arguments.layers:
        for command in ("explain", "compile"):
            print(f"{layers} layers, {command}: {measure(arguments.fusemm, command, layers)}")


if __name__ == "__main__":
    main()
