"""A whole run, with all that the coordinator and a site receive."""

from typing import NamedTuple

import numpy as np

import synthetic
from bench import Bench
from fedcohort_core.protocol.envelope import Envelope
from fedcohort_core.protocol.request import Request


class Exchange(NamedTuple):
    """A site receives the request, and the coordinator the total."""

    request: Request
    total: dict


class Recording(Bench):
    def __init__(self, table, sites):
        super().__init__(table, sites)
        self.exchanges, answer = [], self.grid._answer

        def record(message):
            asked = Envelope.read(message)
            request = asked.open(self.grid.plan[asked.stage, asked.kind].request)
            self.exchanges.append(Exchange(request, answer(message)))
            return self.exchanges[-1].total

        self.grid._answer = record
        self.frame = synthetic.pool(sites)

    def run(self):
        self.findings = self.conduct()
        self.results = self.findings.results.to_json()
        return self

    def all(self, kind, stage=""):
        return [
            exchange
            for exchange in self.exchanges
            if exchange.request.wire_name == kind and exchange.request.stage.startswith(stage)
        ]

    def one(self, kind, stage=""):
        (exchange,) = self.all(kind, stage)
        return exchange

    @property
    def roles(self):
        """[replicate, pooled row]. It is the truth to score an attack by, and no part of a view."""
        return np.hstack([responder.hospital.site.roles for responder in self.sites.values()])
