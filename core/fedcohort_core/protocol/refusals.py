"""Why a site gave no answer. The code is all that leaves; the details stay with the steward."""

from enum import IntEnum

from fedcohort_core.errors import FedcohortError


class Refusal(IntEnum):
    """The codes with which a site can refuse, numbered above Flower's own error codes."""

    PROTOCOL = 100
    STUDY = 101
    DATA = 102
    DATA_CHANGED = 103
    POLICY = 104
    SITES_CHANGED = 105
    STORAGE = 106
    STALE_KEYS = 107
    BAD_KEYS = 108
    UNPLANNED = 109
    NEW_INPUTS = 110
    DIVERGED = 111
    FAILED = 112
    SETUP = 113
    SPENT = 114
    FEW_IN_COMMON = 115
    LEADING_ZEROS = 116
    OTHER_SHARE = 117
    EMPTY_SPLIT = 118
    EARLIER_RELEASE = 119
    NEARLY_SAME_PATIENTS = 120
    UNCONFIRMED_ROSTER = 121

    @property
    def reason(self) -> str:
        """The refusal in words, to follow the site's name in a sentence."""
        return _REASONS[self]

    @property
    def passes(self) -> bool:
        """Whether asking again may be enough."""
        return self in (Refusal.STORAGE, Refusal.STALE_KEYS)

    @property
    def needs_steward(self) -> bool:
        """Whether the client stops for its steward to act, while the coordinator waits."""
        return self <= Refusal.SITES_CHANGED or self in (
            Refusal.SETUP,
            Refusal.SPENT,
            Refusal.NEARLY_SAME_PATIENTS,
            Refusal.UNCONFIRMED_ROSTER,
        )

    @property
    def is_about_input(self) -> bool:
        """Whether the cause lies in a user's data or settings, and not in the software."""
        return self.needs_steward or self is Refusal.DIVERGED or self >= Refusal.FEW_IN_COMMON


_REASONS = {
    Refusal.PROTOCOL: "speaks another protocol version; both ends need the same release",
    Refusal.STUDY: "holds a different study file; its steward has been shown the difference",
    Refusal.DATA: "cannot use its data file; its steward has been shown why",
    Refusal.DATA_CHANGED: (
        "has a data file that changed after it answered for this study; its steward can restore "
        "the file, or agree to a new run with --new-run"
    ),
    Refusal.POLICY: "has a policy that forbids this study; its steward has been shown why",
    Refusal.SITES_CHANGED: (
        "answered for this study with another set of sites; its steward can agree to a new run "
        "with --new-run"
    ),
    Refusal.STORAGE: "cannot write its audit log; its disk may be full",
    Refusal.STALE_KEYS: "needs fresh mask keys",
    Refusal.BAD_KEYS: "was sent mask keys that the sites had not signed",
    Refusal.UNPLANNED: "refused a request that is not in the study's plan",
    Refusal.NEW_INPUTS: (
        "refused to answer an exchange again with new inputs; if a site's data changed, "
        "start a new run, to which each steward agrees with --new-run"
    ),
    Refusal.DIVERGED: "found that the weights diverged; lower the model's learning_rate",
    Refusal.FAILED: "met an unexpected error; its steward has been shown the details",
    Refusal.SPENT: (
        "has spent this study's privacy budget in another run; its steward can agree to spend it "
        "again with --new-run"
    ),
    Refusal.FEW_IN_COMMON: (
        "found that the parties have too few patients in common, or none; check that both use the "
        "same identifiers"
    ),
    Refusal.LEADING_ZEROS: (
        "found that one party's identifiers have leading zeros and the other's have lost them; "
        "set id_digits in that party's mapping, or export them as text"
    ),
    Refusal.OTHER_SHARE: "holds a share of the model from another run than the other party's",
    Refusal.EMPTY_SPLIT: "found that the split leaves no test patient, or too few to train on",
    Refusal.EARLIER_RELEASE: (
        "began this run under an earlier release, and cannot go on with it; start a new run with "
        "another --out"
    ),
    Refusal.NEARLY_SAME_PATIENTS: (
        "answered an earlier run on nearly the same patients, and the two runs' totals would give "
        "away the few who differ; its steward can agree to this run with --new-run"
    ),
    Refusal.UNCONFIRMED_ROSTER: (
        "does not yet trust this set of sites; its steward has been shown the roster's code, to "
        "compare with the other stewards and give with --roster"
    ),
    Refusal.SETUP: "has stopped; its steward has been shown why",
}


class RefusedError(FedcohortError):
    """A site's refusal as an exception. The message is for whoever runs this process."""

    def __init__(self, refusal: Refusal, message: str) -> None:
        super().__init__(message)
        self.refusal = refusal
        self.exit_status = 2 if refusal.is_about_input else 1
