"""The hash of all that a site has been asked in a run, on which its masks depend.

A request can change how a site answers later ones. A coordinator could thus silence all sites but
one, and read that site's part as the total. Masks therefore cancel only among sites that were asked
the same things in the same order.
"""

import hashlib

from fedcohort_client.state.store import Store
from fedcohort_core.protocol.refusals import Refusal, RefusedError

# The run's whole history is kept under a name that no exchange has.
_LATEST = ""


def extend(store: Store, study: str, exchange: str, request: bytes, summand: bytes) -> bytes:
    """Record an exchange, and return the hash of the history that ends with it.

    request: its digest. summand: the answer before masking, or nothing if it is not for a sum.

    An exchange that is asked again keeps its first history, so sites agree when a run resumes,
    although a crash let only some of them go further. It must then keep its answer too, unless
    nothing has been asked since: else a later request could have silenced this site.
    """
    latest, _ = store.history(study, _LATEST) or (b"", b"")
    answer = hashlib.sha256(summand).digest()
    if earlier := store.history(study, exchange):
        history, first_answer = earlier
        if answer == first_answer:
            return history
        if history != latest:
            raise RefusedError(
                Refusal.NEW_INPUTS,
                f"The coordinator asked for {exchange} again, and this site's answer is not what "
                "it was. Either later requests have changed it, or this machine calculates "
                "differently. Nothing was sent. Have the coordinator start a new run.",
            )
    else:
        history = hashlib.sha256(latest + request).digest()
        store.set_history(study, _LATEST, history, b"")
    store.set_history(study, exchange, history, answer)
    return history
