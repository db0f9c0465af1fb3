"""Private set intersection against openmined.psi, with half of the identifiers in common.

    python benchmarks/intersection.py PEER_PYTHON [IDENTIFIERS]

PEER_PYTHON is an interpreter with openmined.psi, whose pin of protobuf keeps it out of ours.
"""

import resource
import subprocess
import sys
import time


def ours(first, second):
    from fedcohort_strategies.designs.vertical import alignment
    from fedcohort_strategies.designs.vertical.conversation import converse

    def intersect():
        intersection, _ = converse(
            lambda line: alignment.as_holder(line, first),
            lambda line: alignment.as_partner(line, second),
        )
        return len(intersection.keys)

    return intersect


def peer(first, second):
    import private_set_intersection.python as psi

    def intersect():
        client, server = psi.client.CreateWithNewKey(True), psi.server.CreateWithNewKey(True)
        setup = server.CreateSetupMessage(0, len(first), second, psi.DataStructure.RAW)
        return len(
            client.GetIntersection(setup, server.ProcessRequest(client.CreateRequest(first)))
        )

    return intersect


def measure(which, size):
    first, second = ([f"patient-{at + shift}" for at in range(size)] for shift in (0, size // 2))
    intersect, start = {"ours": ours, "peer": peer}[which](first, second), time.perf_counter()
    assert intersect() == size - size // 2
    print(size / (time.perf_counter() - start), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


if __name__ == "__main__":
    size = sys.argv[2] if sys.argv[2:] else "100000"
    if sys.argv[1] in ("ours", "peer"):
        measure(sys.argv[1], int(size))
    else:
        rates = []
        for which, python in (("peer", sys.argv[1]), ("ours", sys.executable)):
            rate, peak = map(
                float, subprocess.check_output([python, __file__, which, size]).split()
            )
            rates.append(rate)
            print(f"{which}: {rate:,.0f} identifiers a second, {peak / 1e6:.2f} GB")
        print(f"ratio: {rates[1] / rates[0]:.2f}")
