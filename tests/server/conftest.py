import pytest

from dllama.chat import guidance
from support.browser import chromium
from support.scripted_http import ScriptedHttp
from support.servers import CONTEXT, real_server


@pytest.fixture(scope="session")
def smol():
    """One server of the real model for all modules, since it is slow to start."""
    with real_server("--max-seq-len", CONTEXT) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def scripted():
    with ScriptedHttp() as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(guidance, "is_harmless", lambda _: True)  # a process for each grammar
        yield server
