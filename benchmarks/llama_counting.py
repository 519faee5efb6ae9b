"""A long Chinese chat against a real `llama-server`, counted in three ways: `make check-counting`."""

import argparse
import itertools
import sys
from collections.abc import Iterator

import httpx

from benchmarks.llama_server import add_server_arguments, llama_server
from ctxstream.processors import History, Memory, build_context

WINDOW, OUTPUT_TOKENS = 1024, 1
GOODS = ("青瓷茶碗", "白釉花瓶", "紫砂茶壶", "彩绘瓷盘", "黑陶香炉", "粗陶酒杯", "蓝釉笔筒")
CITIES = ("景德镇", "杭州", "泉州", "成都", "西安")


def chinese_chat() -> Iterator[tuple[str, str]]:
    """Questions with their answers, for ever."""
    for number, goods, city in zip(itertools.count(1), itertools.cycle(GOODS), itertools.cycle(CITIES)):
        question = f"我想订{number}件{goods}，寄到{city}，请问什么时候能够烧好？"
        yield question, f"好的，订单{number:04}已经登记。{goods}需要先晾干再上釉，大约两周后发往{city}。"


def converse(url: str, settings: dict, turns: int, reports: bool) -> tuple[int, int]:
    """The number of overflows, and the largest input that the server took."""
    history, memory, usage, overflows, largest = History(), Memory(), None, 0, 0
    for question, answer in itertools.islice(chinese_chat(), turns):
        history = history.add({"role": "user", "content": question})
        built = build_context(history, settings, memory=memory, usage=usage if reports else None)
        response = httpx.post(f"{url}/v1/chat/completions", json=built.request, timeout=600, trust_env=False)
        if "exceed_context_size_error" in response.text:
            overflows, usage = overflows + 1, None
        else:
            usage = response.raise_for_status().json()["usage"]
            largest = max(largest, usage["prompt_tokens"])
        history, memory = history.add({"role": "assistant", "content": answer}), built.memory
    return overflows, largest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser)
    parser.add_argument("tokenizer", help="the model's tokenizer.json")
    parser.add_argument("--turns", type=int, default=40)
    arguments = parser.parse_args()
    plain = {"model": "local", "max_output_tokens": OUTPUT_TOKENS, "models": {"local": {"context_window": WINDOW}}}
    ways = {
        "`o200k_base` and 1.25": (plain, False),
        "The same, with `usage`": (plain, True),
        "`tokenizer`": (plain | {"tokenizer": arguments.tokenizer}, False),
    }
    print("| Counted with | Requests | Overflows | Largest accepted input |\n|---|---|---|---|")
    overflowed = []
    with llama_server(arguments, WINDOW) as url:
        for name, (settings, reports) in ways.items():
            overflows, largest = converse(url, settings, arguments.turns, reports)
            print(f"| {name} | {arguments.turns} | {overflows} | {largest} |", flush=True)
            overflowed.append(overflows > 0)
    sys.exit("a request overflowed in spite of usage or the tokenizer" if any(overflowed[1:]) else 0)


if __name__ == "__main__":
    main()
