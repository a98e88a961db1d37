"""A database on a PostgreSQL server, which many machines can share."""

from __future__ import annotations

import importlib.util
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import sqlalchemy
from optuna.storages import RDBStorage
from sqlalchemy.engine import URL

from autotune.errors import InputError, Unavailable
from autotune.store.database import FAILURES, NoStudy, Storage, WrongPassword, cause, disposing

# Any number will do that no other program takes for an advisory lock.
_LOCK = int.from_bytes(b"autotune")
# A machine that goes down does not close its connections, and must not be waited for.
_NETWORK = {"connect_timeout": 10, "keepalives_idle": 10, "tcp_user_timeout": 30_000}
# Nor may it keep the lock: the server ends a session that sits in a transaction.
_SERVER_OPTIONS = "-c idle_in_transaction_session_timeout=60s"


class Postgres:
    """The password is in the URL, or wherever libpq finds one: PGPASSWORD or .pgpass."""

    retry_seconds = 120.0

    def __init__(self, url: URL) -> None:
        if importlib.util.find_spec("psycopg") is None:
            raise InputError('PostgreSQL needs a driver: pip install "onnx-autotune[postgres]"')
        self._url = url.set(drivername="postgresql+psycopg")
        query = {key: value for key, value in url.query.items() if "password" not in key.lower()}
        public = URL.create(
            "postgresql", url.username, None, url.host, url.port, url.database, query
        )
        self.url = public.render_as_string()
        # It would print a traceback for each connection that a restart broke.
        logging.getLogger("sqlalchemy.pool").setLevel(logging.CRITICAL)

    def connect(
        self, kind: type[Storage], *, create: bool = False, read_only: bool = False
    ) -> AbstractContextManager[Storage]:
        arguments: dict[str, Any] = {k: v for k, v in _NETWORK.items() if k not in self._url.query}
        options = [str(self._url.query.get("options", "")), _SERVER_OPTIONS]
        options += ["-c default_transaction_read_only=on"] * read_only
        arguments["options"] = " ".join(options)
        settings = {"pool_pre_ping": True, "connect_args": arguments}
        engine = sqlalchemy.create_engine(self._url, **settings)
        try:
            # Two processes that create the tables at once would both fail.
            with _locked(engine) as connection:
                if not (create or sqlalchemy.inspect(connection).has_table("studies")):
                    raise NoStudy(f"{self.url} holds no study.")
                url = self._url.render_as_string(hide_password=False)
                storage = kind(url, settings, skip_table_creation=not create)
        except FAILURES as error:
            message = f"Cannot connect to {self.url}: {_reason(error)}."
            # libpq gives no error code for a connection that fails, only this text.
            if "password" in _reason(error):
                raise WrongPassword(f"{message} Put it in the URL, or set PGPASSWORD.") from None
            raise Unavailable(message) from None
        except RuntimeError as error:  # Optuna's tables are those of another version.
            raise InputError(f"Cannot use {self.url}: {_reason(error)}.") from None
        finally:
            engine.dispose()
        return disposing(storage)

    def exclusive(self, storage: RDBStorage) -> AbstractContextManager[object]:
        return _locked(storage.engine)

    def now(self, storage: RDBStorage) -> float:
        with storage.engine.connect() as connection:
            result = connection.exec_driver_sql("SELECT extract(epoch FROM now())")
            return float(result.scalar_one())

    def explain(self, error: Exception) -> InputError:
        return Unavailable(f"The database {self.url} has stopped answering: {_reason(error)}.")


def _reason(error: Exception) -> str:
    return cause(error).removeprefix("connection failed: ")


@contextmanager
def _locked(engine: sqlalchemy.Engine) -> Iterator[sqlalchemy.Connection]:
    with engine.begin() as connection:
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_LOCK})")
        yield connection
