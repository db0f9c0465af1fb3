"""The site store is one SQLite file with all that must outlive a message or a crash."""

import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from fedcohort_client.state import audit
from fedcohort_core import arrays
from fedcohort_core.arrays import Arrays
from fedcohort_core.errors import InputError

FILE = "site.sqlite"
FORMAT = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS facts (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS audit (number INTEGER PRIMARY KEY, entry TEXT, hash TEXT);
CREATE TABLE IF NOT EXISTS answered (
    study TEXT, exchange TEXT, request BLOB, keying TEXT, PRIMARY KEY (study, exchange)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS history (
    study TEXT, exchange TEXT, history BLOB, answer BLOB, PRIMARY KEY (study, exchange)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS memory (study TEXT, key TEXT, arrays BLOB, PRIMARY KEY (study, key));
CREATE TABLE IF NOT EXISTS patient_sets (name TEXT PRIMARY KEY, hashes BLOB);
"""
# A piece of a remembered value has that value's key, a tab and its place.
_PIECES = "study = ?1 AND key BETWEEN ?2 || char(9) AND ?2 || char(10)"


class Store:
    """A site's facts, audit log, answered requests, remembered arrays and sets of patients."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection
        self._facts: dict[str, str | None] | None = None
        self._log_holds_forgotten = False

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Open or make the store in a folder, with the site's secret made the first time.

        Every commit is on disk before it returns.
        """
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        if not (folder / FILE).exists():
            (folder / FILE).touch(0o600)
        connection = sqlite3.connect(folder / FILE, isolation_level=None, check_same_thread=False)
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;"
        )
        store = cls(connection)._prepared(secrets.token_bytes(32))
        # The last client may have been killed between forgetting and emptying the log.
        store._empty_log()
        return store

    @classmethod
    def temporary(cls, secret: bytes) -> Self:
        """Make a store that is only in memory."""
        return cls(sqlite3.connect(":memory:", isolation_level=None))._prepared(secret)

    @classmethod
    def read_only(cls, folder: Path) -> Self:
        """Open an existing store for reading, even while its client runs."""
        if not (folder / FILE).is_file():
            raise InputError(f"{folder} has no {FILE}. Give a client's kit or --state folder.")
        uri = f"{(folder / FILE).resolve().as_uri()}?mode=ro"
        return cls(sqlite3.connect(uri, uri=True, isolation_level=None))._checked()

    def close(self) -> None:
        """Close the database."""
        self._db.close()

    @property
    def secret(self) -> bytes:
        """The random key that only this site knows."""
        return bytes.fromhex(self.fact("secret") or "")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit all of the block's changes together, or none if it raises."""
        self._db.execute("BEGIN IMMEDIATE")
        # Nobody else can write until it ends, so each fact need be read only once.
        self._facts = {}
        try:
            yield
            self._db.commit()
        finally:
            self._facts = None
            self._db.rollback()
        if self._log_holds_forgotten:
            self._empty_log()

    def fact(self, key: str) -> str | None:
        """Return the text stored under a key, or None."""
        cache = {} if self._facts is None else self._facts
        if key not in cache:
            row = self._db.execute("SELECT value FROM facts WHERE key = ?", [key]).fetchone()
            cache[key] = str(row[0]) if row else None
        return cache[key]

    def set_fact(self, key: str, value: str) -> None:
        """Store text under a key, in place of any that it had."""
        self._db.execute("REPLACE INTO facts VALUES (?, ?)", [key, value])
        if self._facts is not None:
            self._facts[key] = value

    def answered(self, study: str, exchange: str) -> tuple[bytes, str] | None:
        """Return the digest of the request answered in this exchange, and the last keying."""
        query = "SELECT request, keying FROM answered WHERE study = ? AND exchange = ?"
        row = self._db.execute(query, [study, exchange]).fetchone()
        if row is None:
            return None
        request, keying = row
        return request, keying

    def has_answered(self, study: str) -> bool:
        """Whether any answered request of the study is on record."""
        query = "SELECT 1 FROM answered WHERE study = ? LIMIT 1"
        return self._db.execute(query, [study]).fetchone() is not None

    def set_answered(self, study: str, exchange: str, request: bytes, keying: str) -> None:
        """Record the digest of the request that was answered in an exchange, and the keying."""
        query = "REPLACE INTO answered VALUES (?, ?, ?, ?)"
        self._db.execute(query, [study, exchange, request, keying])

    def forget_answers(self, study: str) -> None:
        """Delete the record of which of a study's requests were answered, and in what order."""
        self._db.execute("DELETE FROM answered WHERE study = ?", [study])
        self._db.execute("DELETE FROM history WHERE study = ?", [study])

    def history(self, study: str, exchange: str) -> tuple[bytes, bytes] | None:
        """Return the hashes of the run's history up to an exchange, and of its answer."""
        query = "SELECT history, answer FROM history WHERE study = ? AND exchange = ?"
        row = self._db.execute(query, [study, exchange]).fetchone()
        return (row[0], row[1]) if row else None

    def set_history(self, study: str, exchange: str, history: bytes, answer: bytes) -> None:
        """Record the hashes that `history` returns."""
        query = "REPLACE INTO history VALUES (?, ?, ?, ?)"
        self._db.execute(query, [study, exchange, history, answer])

    def recall(self, study: str, key: str) -> Arrays:
        """Return the arrays remembered under a key, or raise KeyError."""
        query = f"SELECT arrays FROM memory WHERE {_PIECES} ORDER BY key"
        if not (pieces := self._db.execute(query, [study, key]).fetchall()):
            raise KeyError(key)
        return arrays.from_bytes(b"".join(piece for (piece,) in pieces))

    def remember(self, study: str, key: str, values: Arrays) -> None:
        """Store arrays under a key, in pieces, since one SQLite value holds only a gigabyte."""
        self._db.execute(f"DELETE FROM memory WHERE {_PIECES}", [study, key])
        data = memoryview(arrays.to_bytes(values))
        piece_size = self._db.getlimit(sqlite3.SQLITE_LIMIT_LENGTH) // 8
        pieces = (
            (study, f"{key}\t{start:020}", data[start : start + piece_size])
            for start in range(0, len(data), piece_size)
        )
        self._db.executemany("INSERT INTO memory VALUES (?, ?, ?)", pieces)

    def forget_memory(self, study: str) -> None:
        """Delete a study's remembered arrays, and the history of requests that left them.

        Call it within a transaction, at whose end no byte of them remains in the store's files.
        """
        self._db.execute("DELETE FROM history WHERE study = ?", [study])
        if not self._db.execute("SELECT 1 FROM memory WHERE study = ?", [study]).fetchone():
            return
        # A page that another study's rows keep in use may hold stale copies of this study's.
        others = self._db.execute("SELECT * FROM memory WHERE study != ?", [study]).fetchall()
        self._db.execute("DELETE FROM memory")
        self._db.executemany("INSERT INTO memory VALUES (?, ?, ?)", others)
        self._log_holds_forgotten = True

    def patient_set(self, name: str) -> bytes:
        """Return the hashes of the set of patients that was stored under a name."""
        query = "SELECT hashes FROM patient_sets WHERE name = ?"
        (hashes,) = self._db.execute(query, [name]).fetchone()
        return bytes(hashes)

    def add_patient_set(self, name: str, hashes: bytes) -> None:
        """Store a set of patients' hashes, unless the name already has one."""
        self._db.execute("INSERT OR IGNORE INTO patient_sets VALUES (?, ?)", [name, hashes])

    def log(self, entry: audit.Entry) -> None:
        """Add an entry to the audit log. Call it within a transaction."""
        text = entry.model_dump_json()
        head = audit.link(self.head, text)
        self._db.execute("INSERT INTO audit (entry, hash) VALUES (?, ?)", [text, head])
        self.set_fact("head", head)

    @property
    def head(self) -> str:
        """The hash with which the audit chain ends."""
        return self.fact("head") or audit.GENESIS

    def entries(self) -> Iterator[audit.Entry]:
        """Yield the audit log's entries, and raise BrokenChainError where it stops verifying."""
        # One snapshot, since a running client may be adding to it.
        self._db.execute("BEGIN")
        try:
            rows = self._db.execute("SELECT number, entry, hash FROM audit ORDER BY number")
            yield from audit.verified(rows, self.head)
        finally:
            self._db.rollback()

    def _empty_log(self) -> None:
        """Write the overwritten pages to the database, and cut its write-ahead log to nothing.

        A reader or a full disk can prevent that. It is then tried again after each transaction,
        without waiting, so that an open audit cannot hold up a run.
        """
        (timeout,) = self._db.execute("PRAGMA busy_timeout").fetchone()
        self._db.execute("PRAGMA busy_timeout = 0")
        is_blocked = True
        with suppress(sqlite3.OperationalError):
            is_blocked, _, _ = self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        self._db.execute(f"PRAGMA busy_timeout = {timeout}")
        self._log_holds_forgotten = bool(is_blocked)

    def _prepared(self, secret: bytes) -> Self:
        self._db.executescript(_SCHEMA)
        if self.fact("format") is None:
            with self.transaction():
                self.set_fact("format", str(FORMAT))
                self.set_fact("secret", secret.hex())
        return self._checked()

    def _checked(self) -> Self:
        stored_format = self.fact("format")
        if stored_format != str(FORMAT):
            raise InputError(
                f"The site store has format {stored_format}; this release reads {FORMAT}."
            )
        return self


class StoredMemory:
    """A study's part of the store, as the `Memory` of a site."""

    def __init__(self, store: Store, study: str) -> None:
        self._store = store
        self._study = study

    def __getitem__(self, key: str) -> Arrays:
        return self._store.recall(self._study, key)

    def __setitem__(self, key: str, values: Arrays) -> None:
        self._store.remember(self._study, key, values)
