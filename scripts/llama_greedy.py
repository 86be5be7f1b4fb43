"""A drop-in for Habana's script of this name: greedy batches of a dataset into an int64 accuracy log."""

import argparse
import os
import shutil
import sys
from pathlib import Path

import sut
from accuracy.log import LOG_NAME
from sut.cli.generate import generate_summary
from sut.report.progress import ProgressDisplay

# None of these changes an answer, and each hardware's SUT chooses them for itself.
SWITCHES = [
    *("use_kv_cache", "use_hpu_graphs", "static_shapes", "bucket_internal", "reuse_cache", "trim_logits"),
    *("limit_hpu_graphs", "attn_softmax_bf16", "use_flash_attention", "flash_attention_recompute"),
    *("flash_attention_fast_softmax", "flash_attention_causal_mask"),
]
VALUES = ["bucket_size", "profiling_warmup_steps", "profiling_scope"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model_name_or_path", required=True)
    add("--dataset", type=Path, required=True)
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--n_iterations", type=int, help="batches; default: the whole dataset")
    extent.add_argument("--samples", type=int, help="rows, as an FP8 measurement needs them counted")
    add("--batch_size", type=int, default=1)
    add("--max_input_tokens", type=int, default=1024, help="longer prompts lose their end")
    add("--max_new_tokens", type=int, default=1024)
    add("--bf16", action="store_true", help="default: float32")
    add("--ignore_eos", action="store_true")
    add("--quant_config", type=Path)
    add("--device", default="auto")
    add("--output_dir", type=Path, help="for result.json, the texts and the log")
    add("--log_path", type=Path, help="a folder, or a .json file, for a copy of the log")
    add("--profiling_steps", type=int, default=0, help="any number above 0 traces one short batch")
    add("--local_rank", help="as a launcher passes it; the variable LOCAL_RANK counts")
    for name in SWITCHES:
        add(f"--{name}", action="store_true", help="has no effect")
    for name in VALUES:
        add(f"--{name}", help="has no effect")
    return parser.parse_args()


def main() -> int:
    given = parse_arguments()
    if os.environ.get("LOCAL_RANK", "0") != "0":  # rank 0 starts a process for each card itself
        return 0
    cards = int(os.environ.get("WORLD_SIZE", "1"))
    log = given.log_path and (
        given.log_path if given.log_path.suffix == ".json" else given.log_path / LOG_NAME
    )
    if log and log.exists():
        raise sut.InputError(f"{log} exists. Move it, or choose another --log_path.")
    options = sut.GenerateOptions(
        model=given.model_name_or_path,
        dataset=given.dataset,
        samples=given.samples if given.n_iterations is None else given.n_iterations * given.batch_size,
        batch_size=given.batch_size,
        in_batches=True,
        max_input_tokens=given.max_input_tokens,
        max_new_tokens=given.max_new_tokens,
        dtype="auto" if given.quant_config else "bfloat16" if given.bf16 else "float32",
        ignore_eos=given.ignore_eos,
        quant_config=given.quant_config,
        device=given.device,
        tensor_parallel=cards if cards > 1 else None,
        profile=given.profiling_steps > 0,
        log_dtype="int64",
        out=given.output_dir,
    )
    with ProgressDisplay() as display:
        if idle := [f"--{name}" for name in SWITCHES + VALUES if getattr(given, name)]:
            display.notice(f"The SUT chooses these for itself, so they have no effect: {', '.join(idle)}.")
        answers, result = sut.generate(options, display)
    print(generate_summary(answers, result))
    if answers and log and not log.exists():  # it does by now if it lies in --output_dir
        log.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(result.out, LOG_NAME), log)
    return result.exit_code


if __name__ == "__main__":
    try:
        sys.exit(main())
    except sut.InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
