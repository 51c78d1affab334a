"""Start the Space with no set-up, and time it as its visitors would: `python benchmarks/space_load.py`."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from statistics import median
from urllib.request import urlopen

import psutil
from gradio_client import Client

APP = Path(__file__).resolve().parents[1] / "space" / "app.py"
BASE, QUANTIZED = "HuggingFaceTB/SmolLM2-135M-Instruct", "demo/SmolLM2-135M-Instruct-affine-4bit"
TOPICS = ("tides", "bread", "chess", "volcanoes", "bees", "glass", "radio", "maps")


@contextmanager
def visitor(url: str) -> Iterator[Client]:
    with closing(Client(url, verbose=False, analytics_enabled=False, token=False)) as client:
        yield client


def load_page(client: Client) -> str:
    return str(client.predict(None, "All", "All", 0, api_name="/refresh"))


def chat(url: str, topic: str, new_tokens: int) -> tuple[float, float]:
    """For a new visitor, the seconds until both models have shown a token, and until both have finished."""
    with visitor(url) as client:
        load_page(client)
        start, first = time.perf_counter(), None
        job = client.submit(f"Tell me all about {topic}.", BASE, QUANTIZED, new_tokens, 0, 1, 0, api_name="/chat")
        for transcript, *_ in job:
            if first is None and str(transcript).count("in memory") == 2:
                first = time.perf_counter() - start
        last = str(job.outputs()[-1])
        if first is None or last.count(">length limit<") + last.count(">finished<") != 2:
            raise RuntimeError(f"A visitor got no answer: {last}")
        return first, time.perf_counter() - start


def score(url: str, topic: str) -> None:
    with visitor(url) as client:
        load_page(client)
        if "Mean KL" not in (shown := client.predict(QUANTIZED, f"All about {topic}. " * 12, api_name="/damage")):
            raise RuntimeError(f"A visitor got no scores: {shown}")


def wait(condition: Callable[[], object], every: float) -> None:
    for _ in range(int(900 / every)):
        with suppress(OSError):
            if condition():
                return
        time.sleep(every)
    raise TimeoutError("The Space did not get ready")


def measure(url: str, server: psutil.Process, start: float) -> None:
    def shows(text: str) -> bool:
        with visitor(url) as client:
            return text in load_page(client)

    wait(lambda: urlopen(url).read(), 0.05)
    print(f"page served            {time.perf_counter() - start:6.1f} s after the start")
    wait(lambda: shows("Same token"), 1)
    print(f"first result shown     {time.perf_counter() - start:6.1f} s")
    wait(lambda: not shows("<progress"), 1)
    print(f"all results shown      {time.perf_counter() - start:6.1f} s")

    chat(url, "nothing", 4)
    firsts = [chat(url, topic, 4)[0] for topic in TOPICS]
    print(f"first token of both    {median(firsts):6.2f} s median, {max(firsts):.2f} s at worst")

    with ThreadPoolExecutor(len(TOPICS)) as pool:
        answered = list(pool.map(lambda topic: chat(url, topic, 32)[1], TOPICS))
    print(f"8 visitors, 32 tokens  {min(answered):6.1f} to {max(answered):.1f} s for both replies")

    resident = []
    for done in range(1, 101):
        topic = TOPICS[done % len(TOPICS)]
        score(url, topic) if done % 5 == 1 else chat(url, topic, 4)
        if done % 20 == 0:
            resident.append(f"{server.memory_info().rss / 1e6:.0f}")
    print(f"resident memory        {', '.join(resident)} MB after 20, 40 ... 100 requests")


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env, start = {**os.environ, "GRADIO_SERVER_PORT": str(port)}, time.perf_counter()
    with psutil.Popen([sys.executable, APP], env=env, stdout=subprocess.DEVNULL) as server:
        try:
            measure(f"http://127.0.0.1:{port}", server, start)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
