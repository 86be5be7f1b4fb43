"""`dynamo_worker.py MODEL PORT` starts Dynamo's frontend, and answers for it as the mocks do."""

import asyncio
import itertools
import subprocess
import sys

from dynamo.llm import ModelInput, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime

model, port = sys.argv[1:]


async def generate(request):
    rules = request["stop_conditions"]
    for count, token in enumerate(itertools.cycle([*request["token_ids"][:6], 2]), 1):
        yield {"token_ids": [token]}
        if (stops := token in rules["stop_token_ids"]) or count == rules["max_tokens"]:
            yield {"token_ids": [], "finish_reason": "stop" if stops else "length"}
            return


async def main():
    planes = ["--discovery-backend", "file", "--request-plane", "tcp", "--event-plane", "zmq"]
    address = ["--http-host", "127.0.0.1", "--http-port", port]
    subprocess.Popen([sys.executable, "-m", "dynamo.frontend", *address, *planes])
    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp", event_plane="zmq")
    endpoint = runtime.endpoint("dynamo.backend.generate")
    kind = WorkerType.Aggregated
    await register_model(ModelInput.Tokens, ModelType.Completions, endpoint, model, "tiny", worker_type=kind)
    await endpoint.serve_endpoint(generate)


asyncio.run(main())
