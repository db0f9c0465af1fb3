"""Using a vertical model where both shares are on one machine, as after a simulation."""

from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from fedcohort.classifier import Classifier
from fedcohort_client.table_output import require_writable, risk_table, write_table
from fedcohort_core.arrays import Array
from fedcohort_core.errors import InputError
from fedcohort_strategies.designs.vertical.party import Party
from fedcohort_strategies.designs.vertical.share import CARD
from fedcohort_strategies.studies import load_share


class JointModel(Classifier):
    """A vertical model with both parties' shares.

    Each method takes the parties' tables by their names, or one table with all the columns.
    There is a result for each of the holder's rows: NaN if the partner doesn't have the patient.
    """

    def __init__(self, folders: list[Path], mappings: Any = None) -> None:
        self._mappings = mappings
        self._shares = {share.party: share for share in map(load_share, folders)}
        first = next(iter(self._shares.values()))
        self._study = first.study.predicting(first.name)
        if self._shares.keys() != self._study.parties.keys():
            raise InputError(
                f"This is only {first.party}'s share of the model. Predict together with the other "
                "party, by server --predict and client --predict."
            )
        super().__init__(self._study, first.name, [*self._study.features, *self._study.scans])

    @staticmethod
    def shares_in(folder: Path) -> list[Path]:
        """Find the folders of shares: this folder itself, or those directly in it."""
        return [card.parent for card in (*folder.glob(CARD), *sorted(folder.glob(f"*/{CARD}")))]

    def write_predictions(self, data: Any, out: Path) -> int:
        for source in data.values() if isinstance(data, dict) else [data]:
            require_writable(out, source)
        identifiers, risks = self._predicted(data)
        write_table(out, risk_table(self._study, pa.array(identifiers, pa.string()), risks))
        return len(risks)

    def _risks(self, data: Any) -> Array:
        _, risks = self._predicted(data)
        return risks

    def _predicted(self, data: Any) -> tuple[list[str], Array]:
        """Have both parties predict in this process. Returns the identifiers and the risks."""
        study = self._study
        study.require_extra()
        from fedcohort.simulating.site_data import read_parties
        from fedcohort_strategies.designs.vertical import conversation, prediction

        rows = read_parties(study, data, self._mappings)
        holder = Party(study, study.holder, rows[study.holder], b"")
        partner = Party(study, study.partner, rows[study.partner], b"")
        risks, _ = conversation.converse(
            partial(prediction.as_holder, holder, self._shares[study.holder]),
            partial(prediction.as_partner, partner, self._shares[study.partner]),
        )
        return rows[study.holder].identifiers, risks
