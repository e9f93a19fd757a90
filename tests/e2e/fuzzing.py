"""Runs schemathesis on a server's own OpenAPI description."""

import os
import subprocess
from pathlib import Path

from harness.serving.server import BIN

# The routes that a model which generates cannot answer.
POOLING_PATHS = "embeddings|rerank|score|classify"


def fuzz(server, folder, *flags):
    checks = "not_a_server_error,response_schema_conformance,content_type_conformance,ignored_auth"
    command = [BIN / "schemathesis", "run", f"{server.url}/openapi.json", "--checks", checks]
    command += [
        "--seed=0",
        "--phases=examples,fuzzing",
        "--no-shrink",
        # A large `max_tokens` is cut to the context, which a model with random weights then fills.
        "--request-timeout=120",
        "--suppress-health-check=all",
    ]
    command += ["--header", f"Authorization: Bearer {server.client.api_key}", *flags]
    hooked = os.environ | {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("fuzzer_hooks.py"))}
    ran = subprocess.run(command, cwd=folder, env=hooked, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout
