"""Stands in for vLLM's model runner, which needs compiled kernels. It answers as the mocks do."""

import itertools

from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase


class Worker(WorkerBase):
    def init_device(self):
        self.requests = {}

    def load_model(self, **_):
        pass

    def initialize_from_config(self, *_):
        pass

    def get_kv_cache_layer_configs(self):
        return {}

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def get_supported_tasks(self):
        return ("generate",)

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def take_draft_token_ids(self):
        return None

    def execute_model(self, step):
        for new in step.scheduled_new_reqs:
            prompt = new.prompt_token_ids
            self.requests[new.req_id] = [len(prompt), itertools.cycle([*prompt[:6], 2])]
        tokens = []
        for name, count in step.num_scheduled_tokens.items():
            request = self.requests[name]
            request[0] -= count
            tokens.append([next(request[1])] if request[0] <= 0 else [])
        return ModelRunnerOutput(req_ids=list(step.num_scheduled_tokens), sampled_token_ids=tokens)
