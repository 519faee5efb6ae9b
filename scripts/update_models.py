"""Write the table of models from a LiteLLM wheel: `make models`."""

import argparse
import csv
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
CATALOG = ROOT / "ctxstream/processors/settings/catalog"
SOURCE = "litellm/model_prices_and_context_window_backup.json"
# The makers' own APIs, and Bedrock. Where two list one name, the first is taken.
PROVIDERS = ("openai", "anthropic", "gemini", "deepseek", "mistral", "xai", "moonshot", "zai", "minimax")
PROVIDERS += ("dashscope", "cohere_chat", "bedrock_converse")
REGIONAL = re.compile(r"bedrock/|[a-z-]+\.[a-z]+\.[a-z]")
PRICES = {
    "input_price": "input_cost_per_token",
    "cache_read_price": "cache_read_input_token_cost",
    "cache_write_price": "cache_creation_input_token_cost",
    "output_price": "output_cost_per_token",
}
# OpenAI's newer models limit the input within the window, and the source gives either of the two figures.
OPENAI_LIMITS = ((400_000, 272_000), (1_050_000, 922_000))


def window_and_input_limit(model: dict[str, Any]) -> tuple[int | None, int | None]:
    """The limit on input and output together, and the limit on input alone."""
    figure = model.get("max_input_tokens")
    if model["litellm_provider"] == "gemini":
        return None, figure
    limits = OPENAI_LIMITS if model["litellm_provider"] == "openai" else ()
    return next((pair for pair in limits if figure in pair), (figure, None))


def rows(source: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A row for each chat model of `PROVIDERS`, in their order."""
    for provider in PROVIDERS:
        for key, model in source.items():
            if model.get("litellm_provider") != provider or model.get("mode") not in ("chat", "responses"):
                continue
            if not REGIONAL.match(key):
                window, input_limit = window_and_input_limit(model)
                yield {
                    "name": key.rpartition("/")[2].lower(),
                    "context_window": window,
                    "max_input_tokens": input_limit,
                    "max_output_tokens": model.get("max_output_tokens"),
                    "supports_tools": model.get("supports_function_calling"),
                    "supports_vision": model.get("supports_vision"),
                    **{ours: f"{model[name] * 1e6:g}" if name in model else None for ours, name in PRICES.items()},
                    "shutdown_date": model.get("deprecation_date"),
                }


def credit(release: str, licence: str) -> str:
    """Where the facts come from, with the notice that the MIT licence asks for."""
    holder = re.search(r"MIT License\s+(Copyright .*)", licence)
    if holder is None:
        raise SystemExit(f"{release} is no longer under the MIT licence")
    notice = re.sub(r"Copyright .*", lambda _: holder[1], (ROOT / "LICENSE").read_text(), count=1)
    return f"The facts in models.csv are taken from {release} ({SOURCE}).\n\n{notice}"


def main() -> None:
    """Replace `models.csv` and the credit beside it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    path = parser.parse_args().wheel
    release = "-".join(path.name.split("-")[:2])
    with zipfile.ZipFile(path) as wheel:
        source = json.loads(wheel.read(SOURCE))
        licence = wheel.read(f"{release}.dist-info/licenses/LICENSE").decode()
    table = {row["name"]: row for row in reversed(list(rows(source)))}
    with (CATALOG / "models.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, next(iter(table.values())), lineterminator="\n")
        writer.writeheader()
        writer.writerows(table[name] for name in sorted(table))
    (CATALOG / "LICENSE").write_text(credit(release, licence))
    print(f"{len(table)} models from {release}")


if __name__ == "__main__":
    main()
