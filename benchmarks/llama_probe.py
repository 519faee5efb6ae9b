"""`replay --probe` with a real `llama-server` as the judge: `make bench-probe`.

It compares recall on with off on LoCoMo's questions, and LLM summaries with local ones on τ-bench's airline chats.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.llama_server import add_server_arguments, llama_server

WINDOW = 8192
TEMPLATE = Path(__file__).with_name("chatml_with_tools.jinja")
PATIENCE_SECONDS = 1800


def recall(endpoint: dict) -> tuple[dict, str]:
    """The settings, and the other arguments. No whole conversation fits the model."""
    probe = endpoint | {"max_output_tokens": 24, "context_window": WINDOW}
    settings = {"max_context_tokens": 800, "recall": True, "recall_share": 0.4, "probe": probe}
    return settings, "--against-set recall=false --probe 60"


def summaries(endpoint: dict) -> tuple[dict, str]:
    """The tools and the system prompt take about 3,200 tokens. The model calls a tool only if it is made to.

    The small window leaves out the whole histories, which take minutes each on a CPU.
    """
    params = endpoint["request_params"] | {"tool_choice": "required", "parallel_tool_calls": False}
    probe = endpoint | {"max_output_tokens": 100, "context_window": 3600, "request_params": params}
    summarizer = endpoint | {"max_output_tokens": 200, "deadline_seconds": PATIENCE_SECONDS}
    settings = {
        "max_context_tokens": 4500,
        "tool_response_retention_strategy": "keep_all",
        "summarizer": summarizer,
        "probe": probe,
    }
    return settings, "--sample 15% --summaries live --against-summaries local --probe 8"


RUNS = {"locomo": recall, "tau_airline": summaries}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser)
    parser.add_argument("corpus", type=Path, help="a folder with locomo.jsonl and tau_airline.jsonl")
    parser.add_argument("results", type=Path, help="a folder for the reports and the caches")
    parser.add_argument("--only", choices=RUNS)
    parser.add_argument("--port", type=int, default=18080, help="fixed, since the caches go by the address")
    arguments = parser.parse_args()
    arguments.results.mkdir(parents=True, exist_ok=True)
    with llama_server(arguments, WINDOW, "--chat-template-file", str(TEMPLATE), port=arguments.port) as url:
        endpoint = {"base_url": f"{url}/v1", "model": arguments.model.stem, "request_params": {"temperature": 0}}
        endpoint |= {"concurrency": 1, "timeout_seconds": PATIENCE_SECONDS}
        for name in [arguments.only] if arguments.only else RUNS:
            settings, options = RUNS[name](endpoint)
            command = [
                sys.executable,
                "-m",
                "ctxstream",
                "replay",
                arguments.corpus / f"{name}.jsonl",
                *options.split(),
            ]
            command += [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
            command += ["--data-dir", arguments.results, "--html", arguments.results / f"{name}.html"]
            if status := subprocess.run(command).returncode:
                sys.exit(status)


if __name__ == "__main__":
    main()
