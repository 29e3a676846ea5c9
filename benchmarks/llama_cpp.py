"""llama.cpp as a peer: `llama-batched-bench`, at the best of its settings. Its times leave sampling out."""

import json
import subprocess
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

PROBE_TOKENS = 4


class Workload(NamedTuple):
    prompt: int
    samples: int
    new_tokens: int


class Setting(NamedTuple):
    unified_cache: bool
    flash_attention: bool

    def flags(self) -> list[str]:
        return ["-kvu" if self.unified_cache else "-no-kvu", "-fa", "on" if self.flash_attention else "off"]


@dataclass(frozen=True)
class LlamaCpp:
    folder: Path
    gguf: Path
    threads: int

    def seconds(self, workload: Workload, setting: Setting, steps: int | None = None) -> float:
        """With `steps`, only that many are run, and the rest are taken to cost the same."""
        prompt, samples, new = workload
        # A unified cache holds the shared prompt once; otherwise each sample has room for its own copy.
        cells = prompt + samples * new if setting.unified_cache else samples * (prompt + new)
        sizes = {"-c": cells, "-npp": prompt, "-ntg": steps or new, "-npl": samples}
        sizes |= {"-t": self.threads, "-tb": self.threads}
        command = [self.folder / "llama-batched-bench", "-m", self.gguf, "-pps", "--output-format", "jsonl"]
        command += [*(str(part) for pair in sizes.items() for part in pair), *setting.flags()]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        result = json.loads(next(line for line in printed.splitlines() if line.startswith("{")))
        return result["t_pp"] + result["t_tg"] * new / result["tg"]

    def best_setting(self, workload: Workload) -> tuple[float, Setting]:
        """The fastest whole run. Steps only get slower, so a probe that already loses rules a setting out."""
        settings = [Setting(*choice) for choice in product((True, False), repeat=2)]
        if workload.samples == 1:  # One sequence has one cache either way.
            settings = settings[:2]
        steps = max(PROBE_TOKENS, 32 // workload.samples)
        probes = {setting: self.seconds(workload, setting, steps) for setting in settings}
        runs: list[tuple[float, Setting]] = []
        # A unified cache slows most as it fills, which flatters its probe, so it is tried last.
        for setting in sorted(settings, key=lambda setting: (setting.unified_cache, probes[setting])):
            if not runs or probes[setting] < min(runs)[0]:
                runs.append((self.seconds(workload, setting), setting))
        return min(runs)
