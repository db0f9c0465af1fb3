import json
import os
import random
import re
import shutil
import signal
import socket
import time
from contextlib import closing

import grpc
import numpy as np
import psutil
import pytest

import fedcohort
import public
import synthetic
from deployment import Relay
from fedcohort.authority import Authority
from fedcohort.provisioning import Kits
from fedcohort_core.protocol import wire
from fedcohort_core.protocol.kit import Kit
from processes import cli, until
from synthetic import hospitals, study


def long_study(rounds):
    return study({"m": synthetic.QUICK_MLP | {"rounds": rounds}, "lr": synthetic.LOGISTIC})


def test_a_deployment_trains_the_model_of_a_simulation(public_data, deploy):
    table, sites = public.flamby(public_data, {"m": synthetic.LOGISTIC})
    deployment = deploy(table, sites)
    clients = [deployment.client(site) for site in sites]
    clients[0].says("No connection to the coordinator")
    for party in [deployment.server(), *clients]:
        party.ends(0)
    simulated = synthetic.run(table, sites)
    assert synthetic.timeless(deployment.results()["models"]) == synthetic.timeless(
        simulated.results["models"]
    )
    assert not (deployment.folder / "run" / "resume").exists()

    (site_folder,) = deployment.kit("switzerland").glob("results/*")
    assert json.loads((site_folder / "results.json").read_text())["models"]["m"]["metrics"][
        "federated"
    ]
    risks = fedcohort.load_model(site_folder / "models" / "m").risk(sites["switzerland"])
    np.testing.assert_array_equal(risks, simulated.models["m"].risk(sites["switzerland"]))
    assert "verifies" in cli("audit", deployment.kit("switzerland")).stdout
    again = deployment.server()
    again.ends(2)
    assert "never overwritten" in again.text


@pytest.mark.parametrize(
    ("kills", "rounds"), [(5, 500), pytest.param(30, 6000, marks=pytest.mark.slow)]
)
def test_kills_change_no_bit_of_the_weights(deploy, kills, rounds):
    deployment, rng = deploy(long_study(rounds), hospitals()), random.Random(kills)
    unbroken = deployment.run("unbroken")
    parties = [deployment.server(), *map(deployment.client, deployment.sites)]
    parties[0].says("Training m")
    for index in range(kills):
        victim = rng.choice(parties) if index else parties[0]
        assert victim.process.poll() is None, "the run ended before all the kills"
        victim.kill()
        victim.start()
        if rng.random() < 0.7:
            # Mostly let training go on, so that the kills fall all over the run.
            size = len(deployment.audit("A"))
            until(lambda size=size: len(deployment.audit("A")) > size + 8)
        time.sleep(rng.random() * 0.1)
    for party in parties:
        party.ends(0, seconds=300)
    assert deployment.weights() == deployment.weights("unbroken")
    assert synthetic.timeless(deployment.results()) == synthetic.timeless(unbroken)
    for site in deployment.sites:
        masked = [entry for entry in deployment.audit(site) if entry.form == "masked"]
        assert len({(e.keying, e.stage, e.kind, e.round) for e in masked}) == len(masked)
        assert len({entry.keying for entry in masked}) > 2


def test_strangers_are_refused_and_the_run_is_unharmed(deploy, tmp_path):
    deployment = deploy(study(), hospitals((300, 200, 150, 100)))
    deployment.kits.revoke("D")
    server, first = deployment.server(), deployment.client("A")
    server.says("Joined: A. Waiting for B, C.")
    assert cli("health", "--kit", deployment.kit("coordinator")).returncode == 0

    def refused(party, words):
        party.ends(2, seconds=30)
        assert words in party.text

    refused(deployment.client("D"), "revoked")
    server.says("Refused D")
    refused(deployment.client("A"), "already running")
    refused(deployment.client("A", "--state", tmp_path / "second"), "already connected as A")
    server.says("second client under the name A")
    refused(deployment.server(out="other"), "already in use")
    refused(deployment.server(), "Another run is writing")

    foreign = Kits(tmp_path / "foreign", 1)
    foreign.found("localhost", deployment.port)
    foreign.add("B")
    refused(deployment.client("B", kit=tmp_path / "foreign" / "B"), "another federation")

    deployment.dial("B", deployment.port, host="127.0.0.1")
    refused(deployment.client("B"), 'does not cover the host name "127.0.0.1"')
    deployment.dial("B", deployment.port)

    text = (tmp_path / "study.toml").read_text()
    (tmp_path / "edited.toml").write_text(text.replace("repeats = 3", "repeats = 4"))
    edited = deployment.client("B", study="edited.toml")
    refused(edited, "validation.repeats: 4 here, 3 at the coordinator")
    server.says("Site B holds a different study file")

    genuine_kit = Kit.read(deployment.kit("B"), "site")
    other = Authority.new().kit("B", "site", genuine_kit.address)
    Kits(tmp_path / "kits", days=-1).renew("B")
    expired = (deployment.kit("B") / "certificate.pem").read_bytes()
    refused(deployment.client("B"), "expired")
    (deployment.kit("B") / "certificate.pem").write_bytes(genuine_kit.certificate)
    for identity in [(), (other.key, other.certificate), (genuine_kit.key, expired), None]:
        if identity is None:
            channel = grpc.insecure_channel(str(genuine_kit.address))
        else:
            credentials = grpc.ssl_channel_credentials(genuine_kit.authority, *identity)
            channel = grpc.secure_channel(str(genuine_kit.address), credentials)
        with channel, pytest.raises(grpc.RpcError) as error:
            next(channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")(iter([]), timeout=10))
        assert error.value.code() is grpc.StatusCode.UNAVAILABLE

    for party in [deployment.client("B"), deployment.client("C"), first, server]:
        party.ends(0)
    assert list(deployment.results()["sites"]) == ["A", "B", "C"]


def test_a_run_can_begin_without_a_site_that_never_joins(deploy):
    deployment = deploy(study(), hospitals())
    deployment.allow_two_sites()
    server, *clients = deployment.server(), deployment.client("A"), deployment.client("B")
    server.says("Waiting for C.")
    server.process.send_signal(signal.SIGINT)
    server.ends(1)
    for party in [deployment.server("--sites", "A,B"), *clients]:
        party.ends(0)
    assert list(deployment.results()["sites"]) == ["A", "B"]


def test_changed_data_is_refused_until_restored_or_agreed(deploy, tmp_path):
    deployment = deploy(long_study(400), hospitals())
    server, a, b, c = deployment.server(), *map(deployment.client, "ABC")
    server.says("Training m")
    original = (tmp_path / "B.csv").read_text()

    def export(text):
        (tmp_path / "draft").write_text(text)
        (tmp_path / "draft").replace(tmp_path / "B.csv")

    fewer = "".join(original.splitlines(keepends=True)[:-1])
    export(fewer)
    b.ends(2)
    assert "data file has changed" in b.text
    server.says("Site B has a data file that changed")
    export(original)
    for party in (deployment.client("B"), server, a, c):
        party.ends(0)

    export(fewer)
    parties = [deployment.server(out="next"), *(deployment.client(s, "--new-run") for s in "ABC")]
    for party in parties:
        party.ends(0)
    assert deployment.results("next")["sites"]["B"]["rows"] == 199


def test_a_site_with_a_new_state_folder_is_trusted_only_with_the_rosters_code(deploy, tmp_path):
    deployment = deploy(study(), hospitals())
    deployment.run()
    server = deployment.server(out="next")
    moved = deployment.client("C", "--state", tmp_path / "new state")
    doubters = [deployment.client(site) for site in "AB"]
    for client in doubters:
        client.ends(2)
        assert "C has another identity than before" in client.text
        assert "--new-run" in client.text
    server.says("with another set of sites")
    moved.says("the roster's code")
    code = re.search(r"code ([\d-]{35})", moved.text)[1]
    assert all(code in client.text for client in doubters)
    convinced = [deployment.client(site, "--new-run", "--roster", code) for site in "AB"]
    for party in (*convinced, moved, server):
        party.ends(0)
    assert deployment.results("next")["sites"].keys() == set("ABC")


def test_a_dropped_link_a_frozen_client_and_a_full_disk_are_waited_out(deploy):
    deployment = deploy(long_study(1500), hospitals())
    with closing(Relay(deployment.port)) as relay:
        deployment.dial("A", relay.port)
        server, a, b, c = deployment.server(), *map(deployment.client, "ABC")
        server.says("Training m")
        b.process.send_signal(signal.SIGSTOP)
        server.says("Lost the link to B", seconds=40)
        site = psutil.Process(c.process.pid)
        unlimited = site.rlimit(psutil.RLIMIT_FSIZE)
        site.rlimit(psutil.RLIMIT_FSIZE, (20_000, unlimited[1]))
        b.process.send_signal(signal.SIGCONT)
        server.says("Site C cannot write its audit log; its disk may be full")
        c.says("Nothing leaves until there is room")
        site.rlimit(psutil.RLIMIT_FSIZE, unlimited)
        size = len(deployment.audit("C"))
        until(lambda: len(deployment.audit("C")) > size + 20)
        relay.cut()
        server.says("Lost the link to A")
        for party in (server, a, b, c):
            party.ends(0)
    assert deployment.results()["models"]["m"]["rounds"] == 1500


def test_a_run_goes_through_a_proxy(deploy):
    deployment = deploy(study(), hospitals())
    with closing(Relay(deployment.port, proxy=True)) as proxy:
        env = os.environ | {"https_proxy": f"http://127.0.0.1:{proxy.port}", "no_proxy": ""}
        server = deployment.server()
        for party in [*(deployment.client(site, env=env) for site in "ABC"), server]:
            party.ends(0)
    assert len(proxy.requests) >= 3
    assert all(line.startswith(f"CONNECT localhost:{deployment.port} ") for line in proxy.requests)


def test_keep_alives_hold_an_idle_link_through_a_long_step(deploy, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import time\n"
        "from fedcohort_strategies.regression import derivatives\n"
        "exact, pauses = derivatives.hessian, [0, 9]\n"
        "derivatives.hessian = lambda *given: time.sleep(pauses.pop()) or exact(*given)\n"
    )
    deployment = deploy(study(), hospitals((300, 200)))
    with closing(Relay(deployment.port, idle=6)) as relay:
        for site in "AB":
            deployment.dial(site, relay.port)
        slow = deployment.client("A", env=os.environ | {"PYTHONPATH": str(tmp_path)})
        for party in (deployment.server(), deployment.client("B"), slow):
            party.ends(0)
    assert deployment.results()["models"]["m"]["train_seconds"] > 9
    assert relay.dropped == 0


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_no_process_connects_to_anything_but_the_coordinator(deploy, tmp_path):
    deployment = deploy(long_study(3), hospitals((300, 200)))

    def traced(name):
        calls = "trace=connect,sendto,sendmmsg"
        return {"prefix": ["strace", "-f", "--seccomp-bpf", "-e", calls, "-o", tmp_path / name]}

    server = deployment.server(**traced("server.trace"))
    for party in [*(deployment.client(s, **traced(f"{s}.trace")) for s in "AB"), server]:
        party.ends(0)
    calls = [
        line
        for path in tmp_path.glob("*.trace")
        for line in path.read_text().splitlines()
        if "AF_INET" in line
    ]
    assert calls
    # Port 0 is the C library sorting the coordinator's addresses by route; it sends no packet.
    for call in calls:
        assert re.search(
            rf'htons\((0|{deployment.port})\).*"(::1|(::ffff:)?127\.0\.0\.1)"', call
        ), call


def test_a_port_in_use_is_named(deploy):
    deployment = deploy(study(), hospitals())
    with socket.create_server(("127.0.0.1", deployment.port)):
        server = deployment.server()
        server.ends(2)
    assert f"{deployment.port}: the port is already in use" in server.text


@pytest.mark.slow
def test_a_model_of_200_megabytes_passes(deploy):
    model = {"type": "mlp", "hidden": [7100, 7100], "rounds": 1, "learning_rate": 0.001}
    sites = synthetic.with_split(hospitals((60, 60)))
    deployment = deploy(study({"m": model}, split=synthetic.FIXED), sites)
    deployment.run()
    assert len(deployment.weights()[0]) > 200e6


@pytest.mark.slow
def test_every_strategy_resumes_bit_for_bit_after_a_kill(deploy):
    names = "fedsgd", "fedprox", "fedadam", "fedyogi", "scaffold", "fedma"
    models = {name: synthetic.QUICK_MLP | {"strategy": name, "rounds": 150} for name in names}
    models["fedma"] |= {"rounds": 60, "local_epochs": 1, "select": "bee_colony"}
    deployment = deploy(study(models), hospitals((200, 150)))
    deployment.allow_two_sites("allow_own_model = true")
    deployment.run("unbroken")
    run = deployment.audit("A")[-1].run
    parties = [deployment.server(), *map(deployment.client, deployment.sites)]

    def reached(stage):
        return any(
            (e.stage, e.round) == (stage, 90) and e.run != run for e in deployment.audit("B")
        )

    for name in names:
        until(lambda name=name: reached(f"training.{name}.0"))
        for victim in parties[:2]:
            victim.kill()
            victim.start()
    for party in parties:
        party.ends(0)
    assert deployment.weights() == deployment.weights("unbroken")
