import gc
import os
import secrets

import pytest
from hypothesis import HealthCheck, settings

from nemo_sft.tokenization.text_rules import has_two_versions, use_version
from tests import resources

# Ray keeps the first token that a process reads, so every instance must have the same.
RAY_TOKEN = secrets.token_hex()

# These start many processes. Begun last, they would leave one worker running long after the other.
FIRST = (
    "test_package.py",
    "test_distributed.py",
    "test_deepspeed.py",
    "test_ray.py",
    "test_liger.py",
    "test_tiles.py",
    "test_cache.py",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["NEMO_SFT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def full_precision():
    """transformers 4 keeps `bf16=True` in the environment, from where it would reach every later Trainer."""
    yield
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


@pytest.fixture(autouse=True)
def tokenizers_as_loaded():
    """A trainer puts a tokenizer's own rules back in place, which would reach every later test."""
    yield
    for tokenizer in filter(has_two_versions, resources.LOADED_TOKENIZERS.values()):
        use_version(tokenizer, rebuilt=True)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in FIRST)
    # Or every full collection would walk all of torch and transformers.
    gc.freeze()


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


@pytest.fixture(scope="module")
def ray_cluster(tmp_path_factory):
    """A local Ray instance that talks to loopback only. Yields its address."""
    home = tmp_path_factory.mktemp("home")
    # Without this file Ray asks the clouds' metadata services where it runs, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    with pytest.MonkeyPatch.context() as lasting:
        lasting.setenv("RAY_USAGE_STATS_ENABLED", "0")
        lasting.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Selects loopback, on Linux too.
        lasting.setenv("RAY_AUTH_MODE", "token")
        lasting.setenv("RAY_AUTH_TOKEN", RAY_TOKEN)
        import ray

        with pytest.MonkeyPatch.context() as starting:
            starting.setenv("HOME", str(home))
            started = ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=200 << 20)
        yield started.address_info["address"]
        ray.shutdown()
