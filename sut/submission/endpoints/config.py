"""The client's config: the benchmark's settings, then the submitter's, then those that make it a point."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from qsl import InputError
from qsl.chats import Chat, read_chats, recorded_answers
from qsl.files import format_suffix
from qsl.readers import SUFFIXES, read_table
from qsl.table import REFERENCE_COLUMNS
from sut.backends.endpoint.access import KEY_VARIABLE
from sut.model_files import ModelFiles
from sut.records.folder import Folder
from sut.submission.endpoints.conversations import Conversations
from sut.submission.endpoints.definition import ClientDefinition
from sut.submission.endpoints.listing import Listing
from sut.workloads.benchmark import Benchmark
from sut.workloads.demo import demo_rows

Json = dict[str, Any]
STAND_IN = "rehearsal"  # the model's and the dataset's name, where either is not the official one
DEMO_ROWS = 32
SHORT_PROMPT = 256  # tokens that a stand-in's prompts are given room for
BARE_TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content | trim }}{% endfor %}"
_EXACT_MATCH = {"eval_method": "string_match", "ground_truth": "answer", "extractor": "identity_extractor"}


class ClientConfig:
    def __init__(
        self,
        definition: ClientDefinition,
        benchmark: Benchmark,
        model: ModelFiles,
        rehearsal: bool,
        folder: Path,
        shares_cores: bool,
        settings: Json | None = None,
    ) -> None:
        """`shares_cores`: the model runs on this machine's processors, of which the client must take few.

        `settings` are those that this version of the client needs.
        """
        self._most_context = definition.serving.max_model_len or model.context
        self._settings, self.template_file = settings or {}, folder / "chat_template.jinja"
        self._definition, self._model_folder, self._shares_cores = definition, model.folder, shares_cores
        self.listing = listing = Listing.of(benchmark)
        given, self.conversations = definition.dataset, None
        if listing.needs_dataset and not (given or rehearsal):
            given = benchmark.fetched("dataset")
        self.file = given  # the one dataset that we can see
        self._opening, self._longest_prompt = folder / "opening.jsonl", 0
        if benchmark.conversations:
            self.conversations = recorded = Conversations.read(given) if given else Conversations.made_up()
            self.rows = recorded.turns
            sizes = benchmark.conversations, benchmark.samples or self.rows
            self.is_official = (len(recorded.recorded), self.rows) == sizes
            self._longest_prompt = len(model.tokenizer(recorded.longest_prompt, verbose=False)["input_ids"])
            Folder(folder).write(self._opening.name, recorded.opening.lines())
            if not given:
                self.file = folder / "conversations.jsonl"
                Folder(folder).write(self.file.name, recorded.lines())
        elif listing.needs_dataset:
            self.is_official = bool(given and len(read_table(given, trust_pickle=False)) == benchmark.samples)
        else:
            self.is_official = not (given or rehearsal)
        self.prescribed: Json = {"model_params": _generation(benchmark)}
        if self.is_official or self.conversations:
            self.prescribed = merged(self.prescribed, listing.client)
            performance, *scored = self.prescribed["datasets"]
        if self.is_official:
            self.accuracy_rows = benchmark.accuracy_samples or 0
            if (longer := _generation(benchmark.for_mode(accuracy=True))) != _generation(benchmark):
                scored = [each | {"generation_config_override": longer} for each in scored]
        else:
            stand_in, source = folder / "rehearsal.jsonl", None if self.conversations else given
            self.accuracy_rows, path = (
                _write_stand_in(source, stand_in, listing.sends_template),
                _literal(stand_in),
            )
            scored = [
                {"name": "scored-rows", "type": "accuracy", "path": path, "accuracy_config": _EXACT_MATCH}
            ]
            if not self.conversations:
                self.file, performance = stand_in, {"name": "rows", "type": "performance"}
        if not self.conversations:
            self.rows = (benchmark.samples or 0) if self.is_official else self.accuracy_rows
        if self.is_official and (extras := definition.scorer_settings):
            scored = [merged(each, {"accuracy_config": {"extras": extras}}) for each in scored]
        self.prescribed["datasets"] = [
            merged(performance, {"path": self.file and _literal(self.file)}),
            *scored,
        ]
        if listing.sends_template:
            Folder(folder).write(self.template_file.name, BARE_TEMPLATE)

    @property
    def datasets(self) -> list[Json]:
        return self._any_point["datasets"]

    @property
    def load_pattern(self) -> str:
        return "agentic_inference" if self.conversations else "concurrency"

    @property
    def samples(self) -> bool:
        return self._any_point["model_params"].get("temperature") != 0

    @property
    def longest_answer(self) -> int:
        overrides = (each.get("generation_config_override") or {} for each in self.datasets)
        asked = (each.get("max_new_tokens") for each in (self._any_point["model_params"], *overrides))
        usual = self.prescribed["model_params"]["max_new_tokens"]
        return max((each for each in asked if isinstance(each, int) and each > 0), default=usual)

    @property
    def context(self) -> int:
        """The tokens that a request needs. A stand-in's prompts may be short enough for any room."""
        room = SHORT_PROMPT if self._most_context is None else self._most_context - self.longest_answer
        least = self.longest_answer + max(min(room, SHORT_PROMPT), self._longest_prompt, 1)
        return max(least, self.listing.context) if self.is_official else least

    @property
    def roomy_context(self) -> int:
        """Enough for a stand-in's prompts that are as long as the official ones."""
        wanted = max(self.context, self.listing.context or self._most_context or 0)
        return min(wanted, self._most_context or wanted)

    @property
    def _any_point(self) -> Json:
        return self.whole(self.fixed(0, 0, [], "", Path()), scored=True)

    def fixed(self, concurrency: int, samples: int, urls: Sequence[str], name: str, report: Path) -> Json:
        """What the submitter's settings may remove, for a client that names it otherwise, but not change."""
        seeds = self._definition.seeds
        runtime = {
            "n_samples_to_issue": samples,
            "scheduler_random_seed": seeds.scheduler_rng_seed,
            "dataloader_random_seed": seeds.sample_index_rng_seed,
        }
        # vLLM and SGLang refuse a larger seed. The client sends it only in a chat, and Llama's are greedy.
        is_sendable = seeds.model_seed < 2**63 or "endpoint_config" in self.prescribed
        fixed = {
            "type": "online",
            "model_params": {
                "name": _literal(name),
                "seed": seeds.model_seed if is_sendable else None,
                "streaming": "on",
            },
            "settings": {
                "runtime": runtime,
                "load_pattern": {"type": self.load_pattern, "target_concurrency": concurrency},
            },
            "endpoint_config": {"endpoints": list(urls)},
            "report_dir": _literal(report),
        }
        if not self.conversations:
            return fixed
        # The client counts conversations, and the rules list every sampling parameter that may be sent.
        passes, (performance, *scored) = samples // self.rows, self.prescribed["datasets"]
        count = {"num_trajectories_to_issue": passes * len(self.conversations.recorded) or 1}
        path = {"path": _literal(self._opening)} if samples and not passes else {}
        uncounted = {"model_params": {"seed": None}, "settings": {"runtime": {"n_samples_to_issue": None}}}
        datasets = [merged(performance, {"agentic_inference": count, **path}), *scored]
        return merged(fixed, uncounted) | {"datasets": datasets}

    def whole(self, fixed: Json, scored: bool) -> Json:
        workers = {"num_workers": 1} if self._shares_cores else {}
        usual: Json = {
            "model_params": {"tokenizer_name": _literal(self._model_folder)},
            "settings": {"client": {"warmup_connections": 0, **workers}, **self._settings},
            "enable_cpu_affinity": not self._shares_cores,
        }
        if os.environ.get(KEY_VARIABLE, "").strip():  # the client looks it up, so that no file holds it
            usual["endpoint_config"] = {"api_key": f"${{{KEY_VARIABLE}}}"}
        config = merged(merged(merged(usual, self.prescribed), fixed), self._definition.client_settings)
        config["datasets"] = [each for each in config["datasets"] if scored or each.get("type") != "accuracy"]
        return config

    def fingerprinted(self, concurrency: int, scored: bool) -> str:
        """Without what differs between two runs of one point, or counts by its content."""
        config = self.whole(self.fixed(concurrency, 0, [], "", Path()), scored)
        text = json.dumps(merged(config, {"endpoint_config": {"api_key": None}}), sort_keys=True)
        for path in filter(None, (self.file, self._model_folder)):
            text = text.replace(json.dumps(_literal(path)), "")
        return text


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Json:
    """Key by key. None removes a key."""
    result = dict(base)
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict):
            result[key] = merged(result[key] if isinstance(result.get(key), dict) else {}, value)
        else:
            result[key] = value
    return result


def changed_keys(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The dotted name of each key of `base` that `changes` gives another value, with that value."""
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            yield from ((f"{key}.{inner}", new) for inner, new in changed_keys(base[key], value))
        elif key in base and base[key] != value:
            yield key, value


def _generation(benchmark: Benchmark) -> Json:
    generation = benchmark.generation
    decoding = generation.decoding
    return {
        "max_new_tokens": generation.max_new_tokens,
        "temperature": decoding.temperature,
        "top_p": decoding.top_p,
        **({"top_k": decoding.top_k} if decoding.top_k else {}),
    }


def _literal(text: object) -> str:
    """The client takes $NAME for a variable of the environment."""
    return str(text).replace("$", "$$")


def _write_stand_in(source: Path | None, path: Path, with_template: bool) -> int:
    """Returns the number of rows."""
    if source:
        chats = read_chats(source)[0]
        if format_suffix(source) in SUFFIXES and not recorded_answers(chats):
            table = read_table(source, trust_pickle=False)
            if column := table.find(*REFERENCE_COLUMNS, "answer"):
                answers = map(str, table.cells(column))
                chats = [Chat(chat.messages, answer) for chat, answer in zip(chats, answers, strict=True)]
    else:
        chats = [Chat(Chat.of(prompt).messages, answer) for prompt, answer in demo_rows()[:DEMO_ROWS]]
    if not chats:
        raise InputError(f"{source} holds no prompt.")
    extra = {"chat_template": BARE_TEMPLATE} if with_template else {}
    rows = ({"prompt": chat.turns[0], "answer": chat.answer or "unknown"} | extra for chat in chats)
    Folder(path.parent).write(path.name, "".join(json.dumps(row) + "\n" for row in rows))
    return len(chats)
