"""What was written against a release, or stored with it, still works. Its stored dataset is in tests/store."""

import json
import shutil
from pathlib import Path

import pytest

from tests.released import record

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("*/promises.json"))
# The changelog gives each one's earlier value.
CHANGED_DEFAULTS = {"history", "overflow", "special_tokens_in_text", "shift_labels", "shifted"}
CHANGED_DEFAULTS |= {"packing", "share_prefixes", "packed_attention"}
pytestmark = pytest.mark.parametrize("release", FOLDERS, ids=lambda folder: folder.name)


def promised(release, name):
    return json.loads((release / "promises.json").read_text())[name]


def positional(parameters):
    return [name for name, (kind, _) in parameters.items() if kind.startswith("POSITIONAL")]


def test_every_call_still_binds_with_the_same_defaults(release):
    current = record.signatures()
    for function, before in promised(release, "signatures").items():
        now = current[function]
        assert len(positional(now)) >= len(positional(before)), function
        # A renamed parameter keeps its place, and its old name as a keyword.
        renamed = [old for old, new in zip(positional(before), positional(now), strict=False) if old != new]
        assert all(now[name][0] == "KEYWORD_ONLY" for name in renamed), function
        for name, (kind, default) in before.items():
            assert name in renamed or now[name][0] in (kind, "POSITIONAL_OR_KEYWORD"), (function, name)
            assert default in (None, now[name][1]) or name in CHANGED_DEFAULTS, (function, name)
        required = [name for name, (kind, default) in now.items() if default is None and not kind.startswith("VAR")]
        assert all(name in before and before[name][1] is None for name in required), function


def test_every_flag_is_still_there(release):
    current = record.flags()
    for command, before in promised(release, "flags").items():
        assert set(before) <= set(current[command])


@pytest.mark.parametrize("trainer", ["lightning", "trainer"])
def test_a_checkpoint_resumes_with_the_same_batches_and_weights(release, trainer, tmp_path):
    if trainer == "lightning":
        resumed = record.lightning_run(ckpt_path=release / "lightning.ckpt")
    else:
        resumed = record.trainer_run(tmp_path, str(release / "trainer"))
    whole = promised(release, trainer)
    assert resumed["steps"] == whole["steps"][record.SAVED_AT :]
    assert resumed["norm"] == pytest.approx(whole["norm"], abs=1e-6)


def test_a_killed_run_of_the_command_resumes_to_the_same_weights(release, tmp_path):
    if not (release / "command").exists():
        pytest.skip("this release had no `nemo-sft train`")
    printed, norm = record.command_run(shutil.copytree(release / "command", tmp_path / "moved"))
    assert f"checkpoint-{record.SAVED_AT}" in printed
    assert norm == pytest.approx(promised(release, "command")["norm"], abs=1e-6)
