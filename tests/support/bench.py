"""A federation in this process whose messages a test can watch or alter."""

from functools import cached_property

from fedcohort.authority import Authority
from fedcohort.simulating import simulated_sites
from fedcohort_client.app import Responder
from fedcohort_client.sources import read_rows
from fedcohort_core.protocol.handshake import Hello
from fedcohort_core.protocol.kit import Address
from fedcohort_core.protocol.plan import plan
from fedcohort_server.conduct import conduct
from fedcohort_server.driver import Driver
from fedcohort_server.queue_grid import InProcessGrid
from fedcohort_server.roll_call import Federation
from fedcohort_server.secure_grid import SecureSumGrid
from fedcohort_strategies.prepare.quantiles import Quantiles
from fedcohort_strategies.prepare.standardise import Standardise
from synthetic import parse

ADDRESS = Address(format=1, host="127.0.0.1", port=1)


class Bench:
    """tamper: called with (site, message, reply), and returns the reply that arrives."""

    def __init__(self, table, sites, tamper=lambda site, message, reply: reply):
        self.study, self.authority, self.tamper = (
            parse(table).with_site_count(len(sites), simulated=True),
            Authority.new(),
            tamper,
        )
        self.sites = {
            name: Responder(
                simulated_sites.hospital(
                    self.study,
                    self.authority.kit(name, "site", ADDRESS),
                    read_rows(self.study, frame),
                )
            )
            for name, frame in sites.items()
        }
        # A private study's noise is keyed by the run's name, so a fixed name seeds it.
        self.hello = Hello(run="0" * 16, study=self.study.canonical)
        self.grid = self.connect(list(sites))
        self.driver = Driver(self.grid, None, lambda *_: None)

    def connect(self, names):
        def link(name):
            return lambda message: self.tamper(name, message, self.sites[name](message))

        self.inner = InProcessGrid({name: link(name) for name in names})
        federation = Federation(names, self.authority.pem, lambda _: True)
        return SecureSumGrid(self.inner, federation, plan(self.study), self.hello)

    def conduct(self):
        """The findings of the whole study."""
        return conduct(self.study, self.driver)

    @cached_property
    def history(self):
        """That of a run which has only standardised its features. The sites answer for it once."""
        history = self.driver.new_history()
        for method in (Quantiles(self.study), Standardise(self.study)):
            self.driver.run(method, history)
        return history

    def scaling(self):
        return self.history.scaling

    def train(self, model="m"):
        """The scaling, and every replicate's weights."""
        for method in self.study.fitting(model):
            self.driver.run(method, self.history)
        return self.scaling(), self.history.parameters(model)
