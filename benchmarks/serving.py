"""Three checks of `moot serve`, which runs in a process of its own while this one plays its clients.

    python benchmarks/serving.py HuggingFaceTB/SmolLM2-135M-Instruct

streams     Concurrent streaming clients all get complete replies, equal to offline generation.
throughput  Tokens a second for those streams against `LLM.generate`, in alternating rounds.
soak        After mixed requests with disconnects and bad input, no page is held and memory is flat.

It prints one JSON object, and exits with 1 if a check fails.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from urllib.request import urlopen

import psutil

from moot import LLM, SamplingParams

CHECKS = ("streams", "throughput", "soak")
LEAST_SHARE = 0.9
MOST_GROWTH_MB = 10
SOAK_CLIENTS = 32
SOAK_CACHE_TOKENS = 8192
"""Small, so that the cache has been filled before memory is first measured."""


@contextmanager
def server(arguments, kv_cache_tokens):
    """The port and the process of `moot serve`."""
    command = [sys.executable, "-c", "from moot.cli import main; main()", "serve", arguments.model]
    command += ["--port", "0", "--kv-cache-tokens", str(kv_cache_tokens)]
    command += ["--threads", str(arguments.threads)] if arguments.threads else []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if found := re.search(r"at http://\S+:(\d+)", line):
                    break
            else:
                sys.exit("the server did not start")
            threading.Thread(target=sys.stderr.writelines, args=(process.stderr,), daemon=True).start()
            yield int(found[1]), psutil.Process(process.pid)
        finally:
            process.terminate()


async def post(port, path, body, leave_after=None):
    """The status and the body. HTTP/1.0 by hand, as the clients share the engine's cores."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(f"POST {path} HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
        async with asyncio.timeout(leave_after):
            head, _, reply = (await reader.read()).partition(b"\r\n\r\n")
        return int(head.split()[1]), reply
    except TimeoutError:
        return "left", b""
    finally:
        writer.close()


async def stream_all(port, prompts, settings):
    """Each reply's text (None if it is incomplete), and the number of chunks in all."""

    async def stream(seed, prompt):
        body = {"prompt": prompt, "seed": seed, "stream": True, "stream_options": {"include_usage": True}}
        status, reply = await post(port, "/v1/completions", body | settings)
        if status != 200 or not reply.endswith(b"data: [DONE]\n\n"):
            return None, 0
        *chunks, last = (json.loads(line[6:]) for line in reply.splitlines() if line.startswith(b"data: {"))
        whole = last.get("usage", {}).get("completion_tokens") == settings["max_tokens"]
        return "".join(chunk["choices"][0]["text"] for chunk in chunks) if whole else None, len(chunks)

    replies = await asyncio.gather(*(stream(seed, prompt) for seed, prompt in enumerate(prompts)))
    return [text for text, _ in replies], sum(chunks for _, chunks in replies)


def loop_seconds(process):
    """The processor time of the server's main thread, which does all the HTTP."""
    main = min(process.threads(), key=lambda thread: abs(thread.id - process.pid))
    return main.user_time + main.system_time


def compare_with_offline(arguments):
    clients, rounds = arguments.clients, arguments.rounds if "throughput" in arguments.checks else 1
    settings = {"max_tokens": arguments.tokens, "temperature": 0.8, "top_p": 0.95, "ignore_eos": True}
    cache = clients * (arguments.tokens + 128)
    offline_seconds, served_seconds, equal, chunks = [], [], 0, 0
    with (
        server(arguments, cache) as (port, process),
        LLM(arguments.model, kv_cache_tokens=cache, threads=arguments.threads) as llm,
    ):
        settings = {**llm.engine.info.sampling_defaults, **settings}
        params = [SamplingParams(seed=seed, **settings) for seed in range(clients)]
        llm.generate(["Warm up."] * 8, params[0].replace(max_tokens=4), use_tqdm=False)
        asyncio.run(stream_all(port, ["Warm up."] * 8, settings | {"max_tokens": 4}))
        loop_before = loop_seconds(process)
        for turn in range(rounds):
            prompts = [f"{turn * clients + client} is a number. Here is why:" for client in range(clients)]
            started = time.perf_counter()
            outputs = llm.generate(prompts, params, use_tqdm=False)
            offline_seconds.append(time.perf_counter() - started)
            started = time.perf_counter()
            texts, chunks = asyncio.run(stream_all(port, prompts, settings))
            served_seconds.append(time.perf_counter() - started)
            equal += sum(text == output.outputs[0].text for text, output in zip(texts, outputs, strict=True))
        loop_share = (loop_seconds(process) - loop_before) / sum(served_seconds)
    tokens = clients * arguments.tokens
    share = statistics.median(a / b for a, b in zip(offline_seconds, served_seconds, strict=True))
    results = {
        "streams": {
            "replies": clients * rounds,
            "equal_to_offline": equal,
            "passed": equal == clients * rounds,
        },
        "throughput": {
            "offline_tokens_per_second": [round(tokens / seconds) for seconds in offline_seconds],
            "served_tokens_per_second": [round(tokens / seconds) for seconds in served_seconds],
            "tokens_per_chunk": round(tokens / max(chunks, 1), 1),
            "event_loop_busy": round(loop_share, 3),
            "median_share": round(share, 3),
            "passed": share >= LEAST_SHARE,
        },
    }
    return {name: result for name, result in results.items() if name in arguments.checks}


def mixed_request(chance):
    """A path, a body, when to hang up, and the statuses that are right."""
    text = f"{chance.random():.4f}"
    chat, messages = "/v1/chat/completions", [{"role": "user", "content": text}]
    short = {"prompt": text, "max_tokens": 3, "stream": chance.random() < 0.5}
    long = short | {"max_tokens": 500, "ignore_eos": True, "n": 2}
    vote = {"messages": messages, "stream": short["stream"], "max_tokens": 3}
    soon = chance.uniform(0, 0.2)
    kinds = [
        (6, "/v1/completions", short, None, {200}),
        (
            2,
            "/v1/completions",
            short | {"prompt": [text, "b"], "n": 2, "logprobs": 2, "echo": True},
            None,
            {200},
        ),
        (1, "/v1/completions", short | {"guided_choice": ["yes", "no"]}, None, {200}),
        (1, chat, {"messages": messages, "max_tokens": 3, "stream": short["stream"]}, None, {200}),
        (0.3, chat, vote | {"vote": {"max_samples": 2, "token_budget": 16}}, None, {200}),
        (3, "/v1/completions", long, soon, {200, "left"}),
        (0.5, chat, vote | {"max_tokens": 500, "vote": {}}, soon, {200, "left"}),
        (2, "/tokenize", {"prompt": text}, None, {200}),
        (2, "/v1/completions", b'{"prompt": ', None, {400}),
        (
            2,
            "/v1/completions",
            short | chance.choice([{"n": 0}, {"prompt": [-1]}, {"guided_regex": "("}]),
            None,
            {400},
        ),
        (1, chat, {"messages": messages, "model": text}, None, {404}),
    ]
    return chance.choices(kinds, [kind[0] for kind in kinds])[0][1:]


async def send_mixed(port, chance, count, statuses):
    requests = iter([mixed_request(chance) for _ in range(count)])

    async def client():
        for path, body, leave_after, right in requests:
            status, reply = await post(port, path, body, leave_after)
            failed_midway = status == 200 and b'data: {"error"' in reply
            statuses[str(status) if status in right and not failed_midway else "wrong"] += 1

    await asyncio.gather(*(client() for _ in range(SOAK_CLIENTS)))


def held(port):
    """What the server still holds, once it has had time to come to rest."""
    names = (
        "kv_cache_pages_in_use",
        "num_requests_running",
        "num_requests_waiting",
        "http_requests_in_progress",
    )
    for _ in range(100):
        with urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            metrics = response.read().decode()
        levels = {name: float(re.search(rf"^moot:{name}{{.*}} (\S+)", metrics, re.M)[1]) for name in names}
        if not any(levels.values()):
            break
        time.sleep(0.1)
    return levels


def soak(arguments):
    chance, statuses, megabytes = random.Random(0), Counter(), []
    with server(arguments, SOAK_CACHE_TOKENS) as (port, process):
        for _ in range(4):
            asyncio.run(send_mixed(port, chance, arguments.requests // 4, statuses))
            levels = held(port)
            megabytes.append(round(process.memory_info().rss / 1e6, 1))
    flat = megabytes[-1] - megabytes[1] <= MOST_GROWTH_MB
    passed = flat and not any(levels.values()) and "wrong" not in statuses
    return {
        "soak": {"statuses": statuses, **levels, "megabytes_after_each_quarter": megabytes, "passed": passed}
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=48, help="of each stream")
    parser.add_argument("--rounds", type=int, default=3, help="of the throughput check")
    parser.add_argument("--requests", type=int, default=2000, help="of the soak")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    results = compare_with_offline(arguments) if {"streams", "throughput"} & {*arguments.checks} else {}
    if "soak" in arguments.checks:
        results |= soak(arguments)
    print(json.dumps(results, indent=2))
    sys.exit(not all(result["passed"] for result in results.values()))


if __name__ == "__main__":
    main()
