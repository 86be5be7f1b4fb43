import json

import numpy as np
import pytest


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def write_log(tmp_path, tokenizer):
    """Write a log in LoadGen's layout. An output is a text, a list of ids, or an entry's raw fields."""

    def write(outputs, dtype="int32", counts=True, rows=None):
        lines = []
        for position, output in enumerate(outputs):
            if isinstance(output, str):
                output = [*tokenizer.encode(output), tokenizer.eos_token_id]
            if isinstance(output, list):
                data = np.array(output, dtype).tobytes().hex().upper()
                output = {"data": data, **({"token_count": len(output)} if counts else {})}
            row = position if rows is None else rows[position]
            lines.append(json.dumps({"seq_id": position, "qsl_idx": row, **output}))
        path = tmp_path / "mlperf_log_accuracy.json"
        path.write_text("[\n" + ",\n".join(lines) + "\n]\n")
        return path

    return write
