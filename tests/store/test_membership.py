"""Several members on one study, in a file and on a real PostgreSQL server."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from autotune.errors import InputError
from autotune.measure import machine
from autotune.space.recipe import Recipe
from autotune.spec import Spec
from autotune.store import membership as memberships
from autotune.store.address import database_at
from autotune.store.database import WrongPassword
from autotune.store.membership import Membership
from autotune.store.postgres import Postgres
from autotune.store.records import Result
from autotune.store.store import Store
from tests.postgres import PASSWORD, postgres


@pytest.fixture(scope="module")
def server():
    with postgres() as running:
        yield running


@pytest.fixture(params=["own file", "sqlite", "postgres"])
def url(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("server").url
    return f"sqlite:///{tmp_path / 'all.db'}" if request.param == "sqlite" else None


def create(folder, url):
    folder.mkdir(exist_ok=True)
    Store.create(folder, Spec(model=folder / "model.onnx", storage=url))


@contextmanager
def member(folder, url, publishes=None):
    with Store.open(folder, url) as store, (membership := Membership(store)).joined(publishes):
        yield store, membership


def claim(store, membership, mark, limit=None):
    return membership.claim(
        Recipe(), mark, limit, lambda: store.claim(Recipe(), "tpe", {}, {}, membership.name, mark)
    )


def test_studies_can_be_created_at_once_in_an_empty_database(server, tmp_path):
    folders = [tmp_path / str(number) for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(create, folders, [server.url] * 4))
    pointers = {(folder / "storage.json").read_text() for folder in folders}
    assert len(pointers) == 4 and PASSWORD not in "".join(pointers)


def test_a_wrong_password_is_a_failure_of_its_own_kind(server, tmp_path):
    with pytest.raises(WrongPassword, match="PGPASSWORD"):
        create(tmp_path, server.url.replace(PASSWORD, "wrong"))


def test_racing_members_run_each_recipe_once_and_keep_to_the_limit(tmp_path, url):
    def work(_):
        with member(tmp_path, url) as (store, membership):
            for mark in "abcdefghijkl":
                if (number := claim(store, membership, mark, limit=7)) is not None:
                    store.finish(number, Result("measured", fingerprint=mark), [1.0])

    create(tmp_path, url)
    with member(tmp_path, url, tmp_path) as (store, membership), ThreadPoolExecutor(3) as pool:
        assert claim(store, membership, "too early") is None
        membership.open(600)
        list(pool.map(work, range(3)))
        assert sorted(trial.result.fingerprint for trial in store.trials()) == list("abcdefg")


@pytest.mark.parametrize(("theirs", "limit", "kept"), [("a", 9, 0), ("b", 1, 0), ("b", 2, 1)])
def test_a_claim_written_without_the_lock_is_checked_again(tmp_path, theirs, limit, kept):
    create(tmp_path, None)
    with member(tmp_path, None, tmp_path) as (store, own), member(tmp_path, None) as other:
        own.open(600)
        claim(*other, theirs)
        late = store.claim(Recipe(), "tpe", {}, {}, own.name, "a")
        assert claim(store, own, "a", limit) == (late if kept else None)
        assert [trial.running for trial in store.trials()] == [True, bool(kept)]


def test_a_silent_member_loses_its_trial_and_a_beating_one_keeps_it(tmp_path, url, monkeypatch):
    create(tmp_path, url)
    monkeypatch.setattr(memberships, "_HEARTBEAT_SECONDS", 0.1)
    with member(tmp_path, url, tmp_path) as (store, membership), member(tmp_path, url) as beating:
        membership.open(600)
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(machine, "name", lambda: "another machine")
            silent = Membership(store)
        silent.building("")
        assert (claim(store, silent, "a"), claim(*beating, "b")) == (0, 1)
        membership.release_abandoned()
        assert all(trial.running for trial in store.trials())

        monkeypatch.setattr(memberships, "_TIMEOUT", 2.0)
        while store.trials()[0].running:
            time.sleep(0.1)
            membership.release_abandoned()
        store.finish(0, Result("measured"), [9.0])  # Too late.
        assert [trial.result.status for trial in store.trials()] == ["interrupted", "running"]
        assert claim(store, membership, "a") == 2


def test_only_one_member_is_in_charge(server, tmp_path):
    create(tmp_path, server.url)
    with (
        member(tmp_path, server.url, tmp_path),
        pytest.raises(InputError, match="Another autotune command is running this study"),
        member(tmp_path, server.url, tmp_path / "a copy"),
    ):
        pass


def test_a_restart_is_waited_out_but_not_for_ever(server, tmp_path, monkeypatch):
    create(tmp_path, server.url)
    with member(tmp_path, server.url, tmp_path) as (store, membership):
        membership.open(600)
        number = claim(store, membership, "a")
        server.stop()
        threading.Timer(1, server.start).start()
        store.finish(number, Result("measured"), [1.5])
        assert [trial.gain for trial in store.trials()] == [1.5]
    monkeypatch.setattr(Postgres, "retry_seconds", 0.5)
    with Store.open(tmp_path, server.url) as store:
        server.stop()
        with pytest.raises(InputError, match=r"postgresql://tuner@\S+ has stopped answering"):
            store.trials()
    server.start()


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://me:hush@hush@db/x",
        "postgresql://me:hush@db:port/x",
        "postgresql://me:hu/sh@hush@db/x",
        "me:hush@db",
        "postgresql://me:se@hush?x=y@host/db",
        "mysql://me:hush@db/x",
    ],
)
def test_a_bad_url_is_not_repeated(text):
    with pytest.raises(InputError, match="--storage takes") as refusal:
        database_at(text)
    assert "hush" not in str(refusal.value)


def test_a_wrong_or_missing_password_is_named_and_not_shown(server, tmp_path, monkeypatch):
    monkeypatch.delenv("PGPASSWORD", raising=False)
    create(tmp_path, server.url)
    public = server.url.replace(f":{PASSWORD}", "")
    for given in (None, server.url.replace(PASSWORD, "hush"), f"{public}?password=hush"):
        with pytest.raises(InputError, match="PGPASSWORD") as refusal, Store.open(tmp_path, given):
            pass
        assert "hush" not in str(refusal.value)


def test_a_command_that_was_replaced_while_silent_stops(tmp_path, monkeypatch):
    create(tmp_path, None)
    with member(tmp_path, None, tmp_path) as (_, first):
        monkeypatch.setattr(memberships, "_TIMEOUT", 0)
        with (
            member(tmp_path, None, tmp_path / "a copy"),
            pytest.raises(InputError, match="took over"),
        ):
            first.open(60)
