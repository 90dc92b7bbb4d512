"""A rank's peak memory while a large model is set up, saved and resumed under ZeRO 3.

    polymp launch --nproc 4 benchmarks/peaks.py FOLDER    # twice: it saves, and then it resumes

A figure is the highest resident memory of any rank, over that just after `polymp.init`, as a
fraction of the whole model's float32 weights.
"""

from __future__ import annotations

import re
import sys
from pathlib import Path

import numpy as np

import polymp
from polymp import models
from polymp.distributed.messages import all_gather_json
from polymp.models.memory import parameter_count

CONFIG = models.LlamaConfig(32000, 768, 2112, 8, 12, tie_word_embeddings=False)


def resident_bytes(field: str) -> int:
    """Read "VmRSS", the resident memory now, or "VmHWM", its peak."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main(folder: Path) -> None:
    mesh = polymp.init(seed=0, device="cpu")
    baseline, is_saved = resident_bytes("VmRSS"), (folder / "run").exists()

    def report(phase: str) -> None:
        peak = max(all_gather_json(resident_bytes("VmHWM") - baseline, mesh.world_group))
        Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
        if mesh.rank == 0:
            print(f"{phase:24}{peak / (4 * parameter_count(CONFIG)):.2f}", flush=True)

    report(f"{parameter_count(CONFIG):,} parameters")
    with polymp.deferred_weights():
        model = models.Llama(CONFIG)
        if is_saved:
            polymp.load_weights(model, folder / "run")
    trainer = polymp.Trainer(model, models.next_token_loss, zero=3, engine="eager")
    report("set-up from files" if is_saved else "set-up from a seed")
    if is_saved:
        trainer.load(folder / "run")
        report("resume")
        return
    trainer.step({"tokens": np.ones((1, 8), int), "targets": np.ones((1, 8), int)})
    report("a step")
    trainer.save(folder / "run")
    report("save")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
