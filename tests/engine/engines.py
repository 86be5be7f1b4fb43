"""The native engine with no SUT around it, for tests that look at its parts."""

import numpy as np

from sut import Inbox, Request, RunOptions, StopRules
from sut.engine.build import build_engine
from sut.engine.devices.cpu import Cpu
from sut.engine.resolving import Traffic, resolve_config
from sut.model_files import ModelFiles


def resolved(model, draft, **options):
    traffic = Traffic(StopRules(9), np.array([50]))
    return resolve_config(RunOptions(draft=draft, **options), ModelFiles(str(model)), Cpu(), traffic)


def built(folder, rules, longest=300, device=None, **options):
    files, traffic = ModelFiles(str(folder)), Traffic(rules, np.array([longest]))
    return build_engine(resolve_config(RunOptions(**options), files, device or Cpu(), traffic), files)


def served(engine, prompts, rules=None):
    requests = [
        Request(row, np.array(prompt), rules or engine.config.rules) for row, prompt in enumerate(prompts)
    ]
    engine.serve(Inbox.holding(requests))
    return [request.output for request in requests]
