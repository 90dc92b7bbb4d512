"""The example that fine-tunes a pretrained model, which it downloads."""

from pathlib import Path

import transformers

EXAMPLE = Path(__file__).parents[2] / "examples" / "classifier" / "finetune.py"


def test_it_learns_and_transformers_loads_the_result(run, tmp_path):
    done = run("-m", "polymp", "launch", "--nproc", 2, EXAMPLE, tmp_path)
    assert float(done.stdout.partition("held-out accuracy:")[2]) > 0.7
    classify = transformers.pipeline("text-classification", str(tmp_path))
    sentences = {
        "numbers": "Return the cube root of a negative value.",
        "files": "Copy a directory and all the files in it.",
        "networks": "Look up the IP address of a host.",
    }
    assert [each["label"] for each in classify(list(sentences.values()))] == list(sentences)
