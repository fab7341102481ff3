import pytest
from msgspec.structs import replace

from llmflow.store.errors import NotFound, Rejected
from llmflow.store.schema import orgs, projects, teams
from llmflow.tenancy.keys import Key, hash_secret
from tests.support.clock import OCTOBER_15

HASH = hash_secret(b"llmf-secret")


def key(key_id="k_1", team="lab-nlp", **fields):
    return Key(id=key_id, org="ignored", team=team, **fields)


@pytest.fixture(autouse=True)
def _projects(sql):
    for team in "lab-nlp", "lab-vision":
        sql(projects.insert().values(team=team, name="thesis", created_at=0, disabled=False))


async def test_a_key_comes_back_whole_with_the_org_of_its_team(store):
    given = key(
        project="thesis",
        owner="ada",
        name='Zoë\'s "laptop" 🚀',
        tags=("b", "a"),
        rpm=2**63 - 1,
        tpm=2**31,
        max_inflight=3,
        created_at=OCTOBER_15 + 0.123456,
    )
    expected = replace(given, org="etabA")
    assert await store.keys.create(given, HASH) == expected
    assert await store.keys.find(HASH) == expected
    assert await store.keys.list() == [expected]
    assert await store.keys.find(hash_secret(b"llmf-other")) is None


async def test_listing_is_by_id_and_includes_revoked_keys(store):
    for key_id, team in ("k_b", "lab-nlp"), ("k_a", "lab-chem"), ("k_0", "lab-nlp"):
        await store.keys.create(key(key_id, team), key_id.encode())
    await store.keys.revoke("k_b")

    assert [(k.id, k.org, k.revoked) for k in await store.keys.list()] == [
        ("k_0", "etabA", False),
        ("k_a", "etabB", False),
        ("k_b", "etabA", True),
    ]
    assert [k.id for k in await store.keys.list("lab-nlp")] == ["k_0", "k_b"]
    for team in "lab-vision", "LAB-NLP", "", "\0", "\ud800":
        assert await store.keys.list(team) == []


async def test_a_revoked_key_is_not_found_and_can_be_revoked_again(store):
    await store.keys.create(key(), HASH)
    await store.keys.revoke("k_1")
    await store.keys.revoke("k_1")
    assert await store.keys.find(HASH) is None


@pytest.mark.parametrize("key_id", ["k_2", "", "k_1\0", "\ud800"], ids=ascii)
async def test_revoking_an_unknown_key(store, key_id):
    await store.keys.create(key(), HASH)
    with pytest.raises(NotFound, match="key does not exist"):
        await store.keys.revoke(key_id)
    assert await store.keys.find(HASH)


@pytest.mark.parametrize(
    ("team", "project", "message"),
    [
        ("nobody", "", 'team "nobody" does not exist'),
        ("\ud800", "", "^team"),
        ("lab-nlp", "other", 'project "other" of team "lab-nlp" does not exist'),
        ("lab-nlp", "\0", "^project"),
        ("lab-chem", "thesis", 'project "thesis" of team "lab-chem"'),
    ],
    ids=ascii,
)
async def test_a_key_needs_its_parents(store, team, project, message):
    with pytest.raises(NotFound, match=message):
        await store.keys.create(key(team=team, project=project), HASH)
    assert await store.keys.list() == []


@pytest.mark.parametrize(
    ("table", "which", "still_live"),
    [
        (projects, projects.c.team == "lab-nlp", ["k_team", "k_sibling", "k_other"]),
        (teams, teams.c.name == "lab-nlp", ["k_sibling", "k_other"]),
        (orgs, orgs.c.name == "etabA", ["k_other"]),
    ],
    ids=["project", "team", "org"],
)
async def test_a_disabled_parent_stops_the_keys_under_it(store, sql, table, which, still_live):
    keys = [
        key("k_project", project="thesis"),
        key("k_team"),
        key("k_sibling", "lab-vision", project="thesis"),
        key("k_other", "lab-chem"),
    ]
    for each in keys:
        await store.keys.create(each, each.id.encode())

    sql(table.update().where(which).values(disabled=True))

    assert [each.id for each in keys if await store.keys.find(each.id.encode())] == still_live
    with pytest.raises(NotFound, match="disabled"):
        await store.keys.create(key(project="thesis"), HASH)


@pytest.mark.parametrize(
    "fields", [{"name": "private"}, {"name": "private\ud800"}, {"name": "private", "rpm": 2**63}], ids=ascii
)
async def test_a_rejection_quotes_no_value(store, fields):
    await store.keys.create(key(), b"private")
    with pytest.raises(Rejected) as caught:
        await store.keys.create(key("k_2", **fields), b"private")
    assert "private" not in str(caught.value)
    assert caught.value.__cause__ is None
