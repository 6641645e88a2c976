"""tidy.py BUILD FILE...: runs clang-tidy on the sources given, many to a translation unit.

Most of clang-tidy's time goes into the standard library's headers, once for each unit. Sources are pasted together and
not included, because some checks fire only in the main file. A unit that fails is checked again source by source, so
every complaint is one that clang-tidy makes of that source alone, and a clash of names costs only time.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

MOST_SOURCES = 32  # In one unit. More save little, and take gigabytes.
ENTRY_POINTS = {"main", "LLVMFuzzerTestOneInput"}  # A unit can have only one of each.
CLANG_TIDY = ["clang-tidy-19", "--quiet", "--config-file=.clang-tidy"]
# Not precompiled headers: clang cannot read GCC's, and they would hide a missing include.
FLAG = re.compile(r"-([DIOUWf]|isystem|std=)")

# These rely on the layout that clang-format gives.
PRIVATE_BLOCK = re.compile(r"^namespace \{\n(.*?)^\}  // namespace\n", re.MULTILINE | re.DOTALL)
DECLARATION = re.compile(
    r"^(?!template|TEST)\w[^\n(={;]*?\b(\w+)(?: final)?(?: : [\w :<>]+)? ?(?:[(={;]|\[)", re.MULTILINE
)
ALIAS = re.compile(r"^using .*", re.MULTILINE)
UNQUALIFIED_NAME = re.compile(r"(?<![\w.])(?<!::)(?<!->)[A-Za-z_]\w*")
COMMENT_OR_STRING = re.compile(r'R"\(.*?\)"|//[^\n]*|"(?:\\.|[^"\\\n])*"', re.DOTALL)


@dataclass
class Source:
    path: str
    flags: list[str]
    text: str
    namespace: str
    leaks: set[str]  # Its private names that later sources would see.
    needs: set[str]  # The names that it looks up outside its private blocks.
    aliases: set[str]

    @staticmethod
    def read(path: str, flags: list[str]) -> "Source":
        text = Path(path).read_text()
        private = COMMENT_OR_STRING.sub("", "".join(PRIVATE_BLOCK.findall(text)))
        public = COMMENT_OR_STRING.sub("", PRIVATE_BLOCK.sub("", text))
        declared = set(DECLARATION.findall(private))
        needs = set(UNQUALIFIED_NAME.findall(public)) | set(UNQUALIFIED_NAME.findall(private)) - declared
        leaks = (declared if has_public_code(text) else set()) | needs & ENTRY_POINTS
        namespace = re.search(r"^namespace ([\w:]+) \{", text, re.MULTILINE)
        scope = f"{namespace[1]}::" if namespace else ""
        return Source(path, flags, text, scope, leaks, needs, set(ALIAS.findall(private)))

    def may_follow(self, earlier: "Source") -> bool:
        if Path(self.path).parts[0] != Path(earlier.path).parts[0]:
            return False
        agreed = set(DECLARATION.findall("\n".join(self.aliases & earlier.aliases)))
        return not self.namespace.startswith(earlier.namespace) or earlier.leaks & self.needs <= agreed


def has_public_code(text: str) -> bool:
    """Whether anything but closing braces follows the first private block."""
    return any(re.search(r"^\w", part, re.MULTILINE) for part in PRIVATE_BLOCK.split(text)[2::2])


def flags_by_path(build: str) -> dict[Path, list[str]]:
    flags = {}
    for entry in json.loads(Path(build, "compile_commands.json").read_text()):
        words = shlex.split(entry["command"].replace(" -isystem ", " -isystem"))
        flags[Path(entry["file"]).resolve()] = [word for word in words if FLAG.match(word)]
    return flags


def units_of(sources: Iterable[Source]) -> list[list[Source]]:
    units: list[list[Source]] = []
    # Inner namespaces go first, as they would see the names of outer ones.
    for source in sorted(sources, key=lambda each: -each.namespace.count("::")):
        fitting = (unit for unit in units if len(unit) < MOST_SOURCES and all(map(source.may_follow, unit)))
        if unit := next(fitting, None):
            unit.append(source)
        else:
            units.append([source])
    return sorted(units, key=len, reverse=True)


def pasted(unit: list[Source]) -> str:
    lines = []
    included: set[str] = set()
    for number, source in enumerate(unit):
        opening = f"using namespace source{number};\n" if has_public_code(source.text) else ""
        text = PRIVATE_BLOCK.sub(rf"namespace {{ namespace source{number} {{\n\1}}}}\n{opening}", source.text)
        repeats = included.copy()  # Each is dropped only once, so a source's own duplicates still show.
        for line in text.splitlines():
            if line in repeats:
                repeats.remove(line)
                continue
            lines.append(line)
            if line.startswith("#include"):
                included.add(line)
    return "\n".join(lines) + "\n"


def complaints(path: str, flags: Iterable[str]) -> str:
    command = [*CLANG_TIDY, path, "--", *flags]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if run.returncode == 0:
        return ""
    output = re.sub(r"^\d+ warnings? generated\.\n", "", run.stdout, flags=re.MULTILINE)
    return output or f"{path}: clang-tidy ended with status {run.returncode}\n"


def suspects_in(unit: list[Source]) -> list[Source]:
    """The sources that have yet to be checked alone."""
    if len(unit) == 1:
        return unit
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as file:
        file.write(pasted(unit))
        file.flush()
        flags = chain(*([*source.flags, f"-iquote{Path(source.path).parent}"] for source in unit))
        found = complaints(file.name, dict.fromkeys(flags))
    if not found:
        return []
    first = re.search(r"error: (.*)", found)
    print(f"tidy: checking {len(unit)} sources one by one, after: {first[1] if first else found}", flush=True)
    return unit


def main(build: str, *paths: str) -> int:
    flags = flags_by_path(build)
    all_flags = list(dict.fromkeys(chain(*flags.values())))  # For a source that this build leaves out.
    units = units_of(Source.read(path, flags.get(Path(path).resolve(), all_flags)) for path in paths)
    with ThreadPoolExecutor(int(os.environ.get("JOBS") or len(os.sched_getaffinity(0)))) as pool:
        suspects = [source for some in pool.map(suspects_in, units) for source in some]
        found = "".join(pool.map(lambda source: complaints(source.path, source.flags), suspects))
    print(found, end="")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
