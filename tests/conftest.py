import os

import pytest
from hypothesis import HealthCheck, settings

from tests import resources

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["NEMO_SFT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture
def smol():
    return resources.tokenizer("smol")


@pytest.fixture
def gpt2():
    return resources.tokenizer("gpt2")


@pytest.fixture
def qwen3():
    return resources.tokenizer("qwen3")


@pytest.fixture
def llama2():
    return resources.tokenizer("llama2-chat")
