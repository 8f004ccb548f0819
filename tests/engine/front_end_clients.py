"""Run by the engine's own Python, for the front ends that do not speak HTTP.

Both print one line of JSON, with "served" or the refusal for each request.
"""

import json
import os
import sys
import time
from pathlib import Path


def grpc_client(address):
    import grpc
    from smg_grpc_proto import sglang_scheduler_pb2 as messages
    from smg_grpc_proto import sglang_scheduler_pb2_grpc as services

    stub = services.SglangSchedulerStub(grpc.insecure_channel(address))
    # The same as the server's own warm-up.
    request = messages.GenerateRequest(
        request_id=f"WARMUP_{time.time()}",
        tokenized=messages.TokenizedInput(
            input_ids=[123, 456, 789, 234, 567, 890, 345], original_text="warmup request"
        ),
        sampling_params=messages.SamplingParams(temperature=0, max_new_tokens=8),
    )
    assert stub.HealthCheck(messages.HealthCheckRequest(), timeout=60).healthy
    try:
        *_, last = stub.Generate(request, timeout=60)
    except grpc.RpcError as error:
        return [error.details()]
    return ["served" if last.complete.output_ids else str(last)]


def embedded(options):
    """Asks under the latch, and again once the latch is gone."""
    import sglang

    def ask():
        try:
            answer = engine.generate("The capital city of France is", {"max_new_tokens": 8})
        except Exception as error:
            return str(error)
        return "served" if answer["output_ids"] else str(answer)

    engine = sglang.Engine(**json.loads(options))
    try:
        refused = ask()
        control = Path(os.environ["KVWATCH_DIR"], "control.json")
        control.with_name("enabled.json").replace(control)
        answers = (time.sleep(0.2) or ask() for _ in range(100))
        return [refused, next(filter("served".__eq__, answers), "never served")]
    finally:
        engine.shutdown()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])), flush=True)
