"""A hospital as a Flower ClientApp: one handler, behind the exit gate."""

from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedcohort_client.gate.exit_gate import ExitGate, Handler
from fedcohort_client.gate.membership import Membership
from fedcohort_client.hospital import Hospital, log
from fedcohort_core import arrays
from fedcohort_core.arrays import Arrays
from fedcohort_core.errors import InputError
from fedcohort_core.protocol import envelope
from fedcohort_core.protocol.envelope import Envelope
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.request import Request
from fedcohort_strategies.designs.vertical.requests import Turn
from fedcohort_strategies.designs.vertical.study import VerticalStudy
from fedcohort_strategies.prepare import oddities
from fedcohort_strategies.prepare.requests.description import Compare


def build(hospital_of: Callable[[Context], Hospital], *, tell: bool) -> tuple[ClientApp, ExitGate]:
    """Build the ClientApp, and the exit gate that its replies leave through.

    tell: whether to log refusals, for a runtime that doesn't read them from the gate.
    """
    gate = ExitGate(hospital_of)

    def tell_steward(message: Message, context: Context, handler: Handler) -> Message:
        reply = handler(message, context)
        if gate.refused:
            log.error("%s", gate.refused)
        return reply

    app = ClientApp(mods=[tell_steward, gate] if tell else [gate])

    @app.query()
    def answer(message: Message, context: Context) -> Message:
        hospital = hospital_of(context)
        asked = Envelope.read(message)
        release = hospital.plan[asked.stage, asked.kind]
        respond = _as_party if isinstance(hospital.study, VerticalStudy) else _as_site
        with np.errstate(over="ignore", invalid="ignore"):
            site_answer = respond(hospital, release.method, asked.open(release.request))
        return envelope.reply(message, arrays.to_bytes(site_answer))

    return app, gate


def _as_site(hospital: Hospital, method: Method[Any], request: Request) -> Arrays:
    site = hospital.site
    site.shared_key = bytes.fromhex(Membership(hospital).engagement.shared_key)
    answer = method.answer(request, site)
    if isinstance(request, Compare) and (sentences := oddities.at_this_site(site)):
        log.warning("%s", "\n".join(f"{hospital.kit.name}: {sentence}" for sentence in sentences))
    return answer


def _as_party(hospital: Hospital, method: Method[Any], request: Request) -> Arrays:
    # Imported here because they need the extra "vertical".
    from fedcohort_client.vertical.correspondence import Correspondence
    from fedcohort_strategies.dense.learner import one_thread
    from fedcohort_strategies.designs.vertical import assessment

    if not isinstance(request, Turn):
        return assessment.answer(request, method.stage, hospital.party)
    membership = Membership(hospital)
    keying = membership.engagement.keying
    if hospital.correspondence is None or hospital.correspondence.keying != keying:
        hospital.correspondence = Correspondence.begin(
            hospital.party, hospital.share, keying, membership.seal()
        )
    with one_thread():
        return hospital.correspondence.answer(request)


class Responder:
    """A hospital's ClientApp with its context, for fedcohort's own runtimes."""

    def __init__(self, hospital: Hospital) -> None:
        # Now, rather than while every other site waits for the first round.
        for module in hospital.study.heavy_modules:
            import_module(module)
        self.hospital = hospital
        self._app, self.gate = build(lambda _: hospital, tell=False)
        self._context = Context(0, 0, {}, RecordDict(), {})

    def __call__(self, message: Message) -> Message:
        return self._app(message, self._context)


def _from_node_config(context: Context) -> Hospital:
    """Open the hospital that a Flower SuperNode's --node-config describes."""
    config = context.node_config
    if absent := [key for key in ("kit", "study", "data") if key not in config]:
        raise InputError(f"The SuperNode's --node-config lacks {' and '.join(absent)}.")
    paths = (Path(str(config[key])) for key in ("kit", "study", "data"))
    state = Path(str(config["state"])) if "state" in config else None
    roster = str(config["roster"]) if "roster" in config else None
    return _opened(*paths, state, config.get("new-run") is True, roster=roster)


_opened = lru_cache(maxsize=1)(Hospital.open)

app, _ = build(_from_node_config, tell=True)
