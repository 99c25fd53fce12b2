"""A run's folder. A kill may come at any moment, so only what `run.json` lists is taken to be whole.

That file is replaced in one move, after the checkpoint or the model that it names is written.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nemo_sft.cli.train import yaml_file
from nemo_sft.cli.train.settings import Settings, without_secrets
from nemo_sft.core.errors import OptionError
from nemo_sft.core.options import Stage, names_at

SETTINGS, REPORT = "settings.yaml", "data_report.txt"
_RECORD, _NEXT_RECORD, _LOCK, _STAGING = "run.json", ".run.json", ".run.lock", ".saving"
_MARK, _VERSION = "nemo_sft_run", 1
# These change no weight, so a run may resume with others.
_FREE = {
    *set(names_at(Stage.RUNNING)) - {"streaming"},
    *("output", "report_to", "run_name", "disable_tqdm", "log_level", "use_cpu", "ddp_timeout", "sample_replies"),
    *("save_minutes", "save_total_limit", "gradient_checkpointing", "dataloader_num_workers", "sequence_parallel"),
    *("on_invalid", "on_unsupervised"),  # A stream may meet its first bad row hours into the run.
}
_ELSEWHERE = "Give another --output, or delete the folder."


class RunFolder:
    """Only the first process uses one.

    The record holds the settings that were `given`, those `resolved` from them, the `data`'s fingerprints, the number
    of `processes`, the step of the latest whole `checkpoint`, and at the end the `result`.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.staging = path, path / _STAGING
        self.record: dict[str, Any] = {}

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out. A run that fails with nothing to resume leaves nothing behind."""
        self._read()
        made = [each for each in (self.path, *self.path.parents) if not each.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / _LOCK, fallback_to_soft=False)  # A marker file would outlive a kill.
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise OptionError(
                f"Another run is still going in {self.path}. Wait for it, or give another --output."
            ) from None
        try:
            self._read()
            self._publish()
            yield
        finally:
            if not self.has_work:
                self._remove_checkpoints(keep=())
                for name in (SETTINGS, REPORT, _NEXT_RECORD, _RECORD):
                    (self.path / name).unlink(missing_ok=True)
                (self.path / _LOCK).unlink(missing_ok=True)
            lock.release()
            with suppress(OSError):
                for each in made:
                    each.rmdir()

    def _read(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise OptionError(f"--output must be a folder, and {self.path} is a file.")
        with suppress(OSError, ValueError):
            record = json.loads((self.path / _RECORD).read_bytes())
            if isinstance(record, dict) and record.get(_MARK) == _VERSION:
                self.record = record
                return
        if others := sorted({each.name for each in self.path.glob("*")} - {_LOCK, _NEXT_RECORD}):
            raise OptionError(
                f"{self.path} holds {others[0]}{' and more' if others[1:] else ''}, and is no run of this release of "
                "`nemo-sft train`. Give --output a new or empty folder."
            )

    @property
    def has_work(self) -> bool:
        return "checkpoint" in self.record or "result" in self.record

    def earlier_run(self, given: Settings) -> dict[str, Any] | None:
        """The record of the run that these settings began, if it got as far as a checkpoint."""
        if not self.has_work:
            return None
        if "result" in self.record and not any(self.path.glob("*.safetensors")):
            raise OptionError(f"{self.path} holds a finished run, but its weights are gone. {_ELSEWHERE}")
        now, then, resolved = map(_unplaced, (without_secrets(given), self.record["given"], self.record["resolved"]))
        differences = [
            line
            for name in sorted({*now, *then} - _FREE)
            if name not in now or now[name] not in (then.get(name, resolved.get(name)), resolved.get(name))
            for line in _differences(name, then.get(name, resolved.get(name)), now.get(name))
        ]
        if differences:
            lines = "".join(f"  {line}\n" for line in differences)
            raise OptionError(
                f"{self.path} holds a run with other settings:\n{lines}To go on with that run, pass only --config "
                f"{self.path / SETTINGS}. For a new one, give another --output, or delete the folder."
            )
        return self.record

    def require_same_data(self, data: Mapping[str, Any]) -> None:
        for what, now in data.items():
            if (then := self.record["data"].get(what, now)) != now:
                before, after = then.get("count"), now.get("count")
                counts = f": {before:,} then, {after:,} now" if before != after else ""
                raise OptionError(
                    f"{self.path} holds another run. {what} differ{counts}. To go on with that run, restore the files "
                    "that it read. For a new one, give another --output, or delete the folder."
                )

    def begin(self, given: Settings, resolved: Settings, data: Mapping[str, Any], processes: int, report: str) -> None:
        given, resolved = without_secrets(given), without_secrets(resolved)
        self.record = {_MARK: _VERSION}
        self._write(given=given, resolved=resolved, data=data, processes=processes)
        (self.path / SETTINGS).write_text(yaml_file.dump(resolved), "utf-8")
        (self.path / REPORT).write_text(report, "utf-8", "backslashreplace")

    def resume_point(self) -> Path | None:
        """The latest whole checkpoint. Any later one was being written, and is removed."""
        latest = self.record.get("checkpoint", 0)
        self._remove_checkpoints(keep=[step for step in self._steps() if step <= latest])
        if latest and latest not in self._steps():
            raise OptionError(f"{self.path} has lost its checkpoint-{latest}, so it cannot resume. {_ELSEWHERE}")
        return self.path / f"checkpoint-{latest}" if latest else None

    def note_checkpoint(self, step: int, limit: int | None, best: int | None) -> None:
        """Trainer would delete the older ones before this one is known to be whole on every rank."""
        self._write(checkpoint=step)
        if limit and limit > 0:
            self._remove_checkpoints(keep=[*self._steps()[-limit:], best])

    def finish(self, result: str, *, keep_checkpoints: bool) -> None:
        """The model is whole in `staging`."""
        self._write(result=result, keep_checkpoints=keep_checkpoints)
        self._publish()

    def _publish(self) -> None:
        if "result" not in self.record:
            shutil.rmtree(self.staging, ignore_errors=True)
        elif self.staging.exists():
            if not self.record["keep_checkpoints"]:
                self._remove_checkpoints(keep=())
            # Nothing loads a folder that lacks its configuration, so that comes last.
            for file in sorted(
                self.staging.iterdir(), key=lambda file: file.name in ("config.json", "adapter_config.json")
            ):
                file.replace(self.path / file.name)
            self.staging.rmdir()

    def _write(self, **changes: Any) -> None:
        with open(self.path / _NEXT_RECORD, "w", encoding="utf-8") as file:
            json.dump(self.record | changes, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        (self.path / _NEXT_RECORD).replace(self.path / _RECORD)
        self.record |= changes

    def _steps(self) -> list[int]:
        return sorted(
            int(match[1]) for name in os.listdir(self.path) if (match := re.fullmatch(r"checkpoint-(\d+)", name))
        )

    def _remove_checkpoints(self, keep: Any) -> None:
        for step in set(self._steps()) - set(keep):
            shutil.rmtree(self.path / f"checkpoint-{step}")


def _unplaced(value: Any) -> Any:
    """Settings with only the last part of each path. A project may move, and its data and weights are compared too."""
    if isinstance(value, dict):
        return {name: _unplaced(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_unplaced, value))
    return os.path.basename(value) if isinstance(value, str) and os.path.isabs(value) else value


def _differences(name: str, then: Any, now: Any) -> Iterator[str]:
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now) == 1:
        yield from _differences(name, then[0], now[0])
    elif isinstance(then, dict) and isinstance(now, dict) and then != now:
        for key in sorted({*then, *now}):
            yield from _differences(f"{name}.{key}", then.get(key), now.get(key))
    elif then != now:
        was, has = (
            "not set" if value is None else "set" if value == {} else f"{value!r:.200}" for value in (then, now)
        )
        yield f"{name}: {was} then, {has} now"
