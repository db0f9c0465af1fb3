import shutil
import sqlite3

import pytest
from cryptography import x509

import synthetic
from bench import ADDRESS
from fedcohort import InputError, examples
from fedcohort.authority import Authority
from fedcohort.provisioning import Kits
from fedcohort_client.policy import Policy, read_policy
from fedcohort_client.state.audit import Entry
from fedcohort_client.state.store import Store
from fedcohort_core.protocol.kit import Kit, Members
from fedcohort_core.protocol.plan import plan
from fedcohort_strategies.studies import read_study
from processes import cli


def provision(kits, *arguments):
    return cli("provision", "--out", kits, *arguments)


@pytest.fixture
def kits(tmp_path):
    done = provision(tmp_path / "kits", "--host=study.example", "--port=9092", "--sites=A, B")
    assert done.returncode == 0, done.stderr
    return tmp_path / "kits"


def admitted(kits, certificate):
    members = Members.read(kits / "coordinator" / "sites.toml")
    return members.admits(x509.load_pem_x509_certificate(certificate))


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_keys_are_private_and_the_authoritys_is_in_no_kit(kits):
    keys = [kits / "authority.key", *kits.glob("*/key.pem")]
    assert [path.stat().st_mode & 0o777 for path in keys] == [0o600] * 4
    assert not any(keys[0].read_bytes() in path.read_bytes() for path in kits.glob("*/*"))
    assert read_policy(kits / "A") == Policy()


def test_adding_renewing_and_revoking_leave_the_others_alone(kits):
    before, old = snapshot(kits / "A"), Kit.read(kits / "B", "site")
    assert provision(kits, "--sites=A,C", "--renew=B").returncode == 0
    new = Kit.read(kits / "B", "site")
    assert (new.key == old.key, new.certificate == old.certificate) == (True, False)
    assert all(admitted(kits, k.certificate) for k in (old, new, Kit.read(kits / "C", "site")))
    assert provision(kits, "--revoke=B").returncode == 0
    assert provision(kits, "--sites=B").returncode == 0
    assert not admitted(kits, old.certificate)
    assert not admitted(kits, new.certificate)
    assert snapshot(kits / "A") == before


def test_the_investigator_is_told_whenever_fewer_than_three_sites_are_left(kits):
    assert "min_other_sites" not in provision(kits, "--sites=C").stdout
    assert "This federation has 2 sites" in provision(kits, "--revoke=A").stdout


def test_the_coordinator_can_move(kits):
    assert provision(kits, "--sites=C", "--host=new.example").returncode == 2
    assert provision(kits, "--renew=coordinator", "--host=new.example").returncode == 0
    certificate = x509.load_pem_x509_certificate(
        Kit.read(kits / "coordinator", "coordinator").certificate
    )
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert [name.value for name in names] == ["new.example", "study.example"]
    assert str(Kit.read(kits / "A", "site").address) == "new.example:9092"


def test_a_site_can_make_its_own_key(kits, tmp_path):
    assert cli("enrol", "--name=C", "--kit", tmp_path / "own").returncode == 0
    request = tmp_path / "own" / "request.pem"
    assert 'asks for "C", not "A"' in provision(kits, f"--sign=A={request}").stderr
    assert provision(kits, f"--sign=C={request}").returncode == 0
    assert not (kits / "C" / "key.pem").exists()
    shutil.copytree(kits / "C", tmp_path / "own", dirs_exist_ok=True)
    assert admitted(kits, Kit.read(tmp_path / "own", "site").certificate)


@pytest.mark.parametrize("name", ["../x", "Coordinator", "a", "x" * 65])
def test_a_site_name_must_be_a_folder_of_its_own(kits, name):
    with pytest.raises(InputError, match="name"):
        Kits(kits, 1).add(name)


def test_a_client_checks_its_own_kit(kits):
    def refused(message):
        with pytest.raises(InputError, match=message):
            Kit.read(kits / "A", "site")

    shutil.copy(kits / "B" / "key.pem", kits / "A")
    refused("does not belong")
    (kits / "A" / "certificate.pem").write_bytes(
        Authority.new().kit("A", "site", ADDRESS).certificate
    )
    refused("another federation")
    shutil.copy(kits / "B" / "certificate.pem", kits / "A")
    Kits(kits, days=-1).renew("B")
    shutil.copy(kits / "B" / "certificate.pem", kits / "A")
    refused("expired")
    shutil.copy(kits / "coordinator" / "certificate.pem", kits / "A")
    refused("not a site's")
    (kits / "A" / "certificate.pem").unlink()
    refused("certificate.pem")


def test_a_policy_cannot_lower_min_cell(kits):
    (kits / "A" / "policy.toml").write_text("min_cell = 3")
    with pytest.raises(InputError, match="min_cell"):
        read_policy(kits / "A")


def test_check_lists_every_release(kits):
    done = cli("check", examples.HEART_STUDY, examples.HEART_DATA, "--kit", kits / "A")
    assert done.returncode == 0
    assert "920 rows" in done.stdout
    for release in plan(read_study(examples.HEART_STUDY)).values():
        assert release.request.sends in done.stdout or not release.size


def test_check_lists_every_problem(tmp_path):
    synthetic.patients(5, 0).to_csv(tmp_path / "other.csv")
    done = cli("check", examples.HEART_STUDY, tmp_path / "other.csv")
    assert (done.returncode, done.stderr.count("has no column")) == (2, 14)


@pytest.mark.parametrize(
    "tampering",
    [
        "UPDATE audit SET entry = replace(entry, 'clear', 'masked') WHERE number = 2",
        "DELETE FROM audit WHERE number = 2",
        "DELETE FROM audit WHERE number = 3",
        "DROP TABLE audit",
    ],
)
def test_audit_exits_with_1_if_the_chain_is_broken(tmp_path, tampering):
    store = Store.open(tmp_path)
    with store.transaction():
        for _ in range(3):
            store.log(Entry(study="s", run="r", kind="SiteSize", form="clear"))
    store.close()
    whole = cli("audit", tmp_path)
    assert (whole.returncode, "3 sent" in whole.stdout) == (0, True)
    sqlite3.connect(tmp_path / "site.sqlite", isolation_level=None).execute(tampering)
    assert cli("audit", tmp_path).returncode == 1
