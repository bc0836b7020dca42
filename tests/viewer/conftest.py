"""Real runs of a tiny model, the server, and Chromium."""

import contextlib
import os
import shutil
import threading

import pytest

from rollick.viewer.run import open_runs
from rollick.viewer.server import listen
from tests.project import Project

HOSTILE = "<script>window.hacked=1</script><img src=x onerror='window.hacked=1'>[bold red]é\x1b[31m"
AGENT = f"""
async def agent(task, chat):
    await chat.reply(max_tokens=3)
    call = {{"id": "1", "type": "function", "function": {{"name": "look_up", "arguments": {{"city": "Oslo"}}}}}}
    chat.messages.append({{"role": "user", "content": "and?"}})
    await chat.reply(max_tokens=3)
    chat.messages += [
        {{"role": "assistant", "content": {HOSTILE!r}, "tool_calls": [call]}},
        {{"role": "tool", "content": "700,000 people", "tool_call_id": "1"}},
    ]
"""
FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)


@pytest.fixture(scope="package")
def runs(tmp_path_factory, tiny_model):
    """Tests must not change them."""
    plain, talking = (Project(tmp_path_factory.mktemp(name), tiny_model()) for name in ("plain", "talking"))
    for project in (plain, talking):
        rows = [
            {"prompt": f"q{n} {HOSTILE * (n == 1)}", "data_source": ["easy", "<b>hard</b>"][n % 2]} for n in range(4)
        ]
        project.write("train.jsonl", rows)
        project.write("val.jsonl", rows[:2])
    plain.train("algorithm.kl_coef=0.1", "train.steps=6", "data.shuffle=false")
    (talking.folder / "agent.py").write_text(AGENT)
    talking.train(f"agent.function={talking.folder}/agent.py:agent", "rollout.max_new_tokens=60", "train.lr=0.002")
    return plain, talking


@pytest.fixture
def copied(runs, tmp_path):
    return shutil.copytree(runs[0].run, tmp_path / "copy")


@pytest.fixture
def serve():
    """Gives the address at which these folders are served."""
    with contextlib.ExitStack() as stack:

        def start(*folders):
            server = stack.enter_context(listen(open_runs(folders), "127.0.0.1", 0))
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}/"

        yield start


def start_chromium():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or shutil.which("chromium-browser")
    for flag in [*FLAGS.split(), "no-proxy-server", "window-size=1400,1000", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    # With the driver named, Selenium downloads nothing and reports nothing.
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


@pytest.fixture(scope="package")
def chromium():
    if not ((shutil.which("chromium") or shutil.which("chromium-browser")) and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver on PATH: apt-get install chromium chromium-driver")
    with start_chromium() as driver:
        yield driver
