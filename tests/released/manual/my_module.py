import torch
from transformers import AutoModelForCausalLM

from sut import SUT


class MySUT(SUT):
    needs_weights = True
    engine, dtype = "my-engine", "float32"
    batch_size = 1

    def load(self):
        self.model = AutoModelForCausalLM.from_pretrained(self.setup.model.folder).float()

    @torch.inference_mode()
    def generate(self, batch):
        for request in batch:
            tokens, cache = request.prompt.tolist(), None
            while not request.done:
                result = self.model(torch.tensor([tokens]), past_key_values=cache, use_cache=True)
                logits, cache = result.logits[0, -1], result.past_key_values
                if not request.may_stop:
                    logits[list(request.rules.eos)] = -torch.inf
                tokens = [int(logits.argmax())]
                request.add(tokens[0])
