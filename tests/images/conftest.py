import pytest

from tests.images import families


@pytest.fixture(scope="session", params=[*families.FAMILIES, "smolvlm"])
def processor(request):
    if request.param != "smolvlm":
        return families.tiny_processor(request.param)
    request.getfixturevalue("smolvlm_loads")
    return families.smolvlm_processor()


@pytest.fixture(scope="session")
def smolvlm_loads():
    try:
        families.smolvlm_processor()
    except ValueError as error:
        if "torchvision" not in str(error):
            raise
        pytest.skip("this release of transformers needs torchvision to load SmolVLM's processor")


@pytest.fixture
def qwen():
    """Its slots and its pixels show an image's size."""
    return families.tiny_processor("qwen2_5_vl")
