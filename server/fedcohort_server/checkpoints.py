"""The coordinator's resume state: the only place that holds totals, and deleted at the end."""

import secrets
import shutil
from pathlib import Path
from typing import Final, Literal

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError

from fedcohort_core import arrays, files
from fedcohort_core.arrays import Record
from fedcohort_core.errors import InputError
from fedcohort_core.protocol.history import StageCost
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.study.study import Study
from fedcohort_server.queue_grid import log

FOLDER = "resume"
FORMAT: Final = 2
_RECORD = "run.json"


class RunRecord(BaseModel):
    """What the coordinator must remember of a run in order to resume it.

    study: its digest. fixed: whether the sites have been asked for a sum, and so cannot change.
    told: the sites that know that the run has ended. ineligible: those with too few cases.
    """

    format: Literal[1, 2] = FORMAT
    run: str
    study: str
    sites: list[str]
    fixed: bool = False
    told: list[str] = []
    ineligible: list[str] = []


class Checkpoints:
    """A run's record and each stage's latest state, in the folder `resume` of its output."""

    def __init__(self, out: Path, study: Study, sites: list[str], *, published: bool) -> None:
        """Resume the run in `out`, or begin one. Its sites may change until they are fixed.

        published: whether the results are written, so that only the sites remain to be told.
        """
        self._folder = out / FOLDER
        self._disk_is_full = False
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self.record = RunRecord(run=secrets.token_hex(8), study=study.digest, sites=sites)
        if self.exist(out):
            try:
                saved = RunRecord.model_validate_json((self._folder / _RECORD).read_bytes())
            except ValidationError:
                raise self._damaged(_RECORD) from None
            if saved.fixed and saved.format != FORMAT and not published:
                raise InputError(
                    f"{out} holds a run that an earlier release of fedcohort left unfinished. This "
                    "release cannot resume it, and has changed nothing there. Either finish it "
                    "with that release at every end, or start again with another --out. If the "
                    "study has [privacy], starting again spends its budget a second time, to which "
                    "each steward agrees with --new-run."
                )
            if saved.fixed and saved.study != study.digest:
                raise InputError(
                    f"{out} holds an unfinished run of a different study. Resume it with its own "
                    f"{out / 'study.toml'}, or choose another --out."
                )
            if saved.fixed:
                self.record = saved
            else:
                self.record = self.record.model_copy(update={"run": saved.run})
        self.update()

    @staticmethod
    def exist(out: Path) -> bool:
        """Whether `out` holds a run to resume."""
        return (out / FOLDER / _RECORD).exists()

    def update(self, **changes: object) -> None:
        """Change these fields of the record, and write it."""
        self.record = self.record.model_copy(update=changes)
        files.write(self._folder / _RECORD, self.record.model_dump_json(), private=True)

    def save(self, stage: Stage, state: Record, cost: StageCost) -> None:
        """Write a stage's state and its cost so far.

        A full disk doesn't stop the run, which then only has further to go back.
        """
        data = arrays.to_bytes(arrays.pack(state) | cost.to_arrays())
        try:
            files.write(self._path(stage), data, private=True)
            self._disk_is_full = False
        except OSError as error:
            if not self._disk_is_full:
                log.warning("The coordinator cannot save its state: %s.", error.strerror)
            self._disk_is_full = True

    def load[R: Record](self, stage: Stage, kind: type[R]) -> tuple[R, StageCost] | None:
        """Read a stage's state and cost, or return None if none was saved."""
        if not self._path(stage).exists():
            return None
        try:
            saved = arrays.from_bytes(self._path(stage).read_bytes())
            cost = StageCost.taken_from(saved)
            return arrays.unpack(kind, saved), cost
        except SafetensorError, KeyError, TypeError:
            raise self._damaged(self._path(stage).name) from None

    def delete_totals(self) -> None:
        """Delete every stage's state, and keep only the record."""
        for path in self._folder.iterdir():
            if path.name != _RECORD:
                path.unlink()

    def delete(self) -> None:
        """Delete the whole folder, after which the run cannot be resumed."""
        shutil.rmtree(self._folder)

    def _path(self, stage: Stage) -> Path:
        return self._folder / f"{stage.name}.safetensors"

    def _damaged(self, name: str) -> InputError:
        return InputError(
            f"{self._folder / name} is damaged, or from another release. Delete {self._folder} to "
            "run the study again from its start."
        )
