"""The guide "Tune on my chats", followed as it is written, on a tiny model under the real one's name."""

import re
import shlex
import shutil
from pathlib import Path

from click.testing import CliRunner

from nemo_sft.cli import main
from tests.cli.runs import logged, settings_of
from tests.resources import ROOT
from tests.stand_ins import INSTRUCT


def test_the_guide_leads_from_a_file_to_a_model_that_answers(here):
    shutil.copytree("tiny", INSTRUCT)
    page, names, printed = (ROOT / "docs/guides/chats.md").read_text("utf-8"), {}, ""
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(block, names)
        elif language == "yaml":
            Path("run.yaml").write_text(block)
        elif block.startswith("nemo-sft"):
            result = CliRunner().invoke(main, shlex.split(block)[1:], catch_exceptions=False)
            assert result.exit_code == 0, result.output
            printed += result.output
    assert "Safe crossing!" in printed
    assert "Warning" not in printed
    before, *_, after = logged("ferry", "eval_loss").values()
    assert after < before
    assert names["result"]["generated_text"][-1]["role"] == "assistant"
    assert settings_of("ferry-lora")["lora"]["r"] == 8
