"""Who may do what: tenants, the admin key, web pages, and starts that would leave a door open."""

import pytest
from structlog.contextvars import merge_contextvars
from structlog.testing import capture_logs

from lockstep.config import ApiKey, Keys
from lockstep.frontend.openai.responses import store
from lockstep.scheduler.request import Tenancy
from tests.support.scripted import ScriptedServer, text_model
from tests.surface.internals import configuration, run_command

RESPONSES, COMPLETIONS = "/v1/responses", "/v1/completions"
ANN, BOB, ADMIN = ({"authorization": f"Bearer {key}"} for key in ("anns-key", "bobs-key", "boss"))
NOBODY = {"x-api-key": ""}
TWO = ["anns-key", "bobs-key"]


def serving(folder, keys, **config):
    return ScriptedServer(*text_model(folder, enable_weight_updates=True, **config), keys=keys)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("shared"), Keys.numbered(TWO, "boss")) as server:
        yield server


def test_a_stored_response_does_not_exist_for_another_key(shared):
    made = shared.http.post(RESPONSES, json={"input": "a secret"}, headers=ANN).json()
    reference = {"type": "item_reference", "id": made["output"][0]["id"]}
    for headers, status in [(BOB, 404), (ADMIN, 404), (ANN, 200)]:
        replies = [
            shared.http.get(f"{RESPONSES}/{made['id']}", headers=headers),
            shared.http.post(RESPONSES, json={"previous_response_id": made["id"]}, headers=headers),
            shared.http.post(
                RESPONSES,
                json={"input": [{"role": "user", "content": "?"}, reference]},
                headers=headers,
            ),
            shared.http.delete(f"{RESPONSES}/{made['id']}", headers=headers),
        ]
        assert [reply.status_code for reply in replies] == [status] * 4


def test_one_key_cannot_push_anothers_responses_out_of_the_store(shared, monkeypatch):
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 20_000)
    kept = shared.http.post(RESPONSES, json={"input": "Hi"}, headers=ANN).json()["id"]
    for _ in range(30):
        shared.http.post(RESPONSES, json={"input": "x" * 1000}, headers=BOB).raise_for_status()
    assert shared.http.get(f"{RESPONSES}/{kept}", headers=ANN).status_code == 200


def test_no_salt_leads_to_another_keys_cache_unless_that_is_shared(shared, tmp_path):
    def salt(server, headers, given=None):
        server.http.post(COMPLETIONS, json={"prompt": "a", "cache_salt": given}, headers=headers)
        return server.request.cache_salt

    anns = salt(shared, ANN)
    assert salt(shared, {"x-api-key": "anns-key"}) == anns != salt(shared, ANN, "other")
    assert anns not in {salt(shared, BOB, given) for given in (None, anns, "key-1", "../key-1/")}
    with serving(tmp_path, Keys.numbered(TWO), share_prefix_cache=True) as server:
        assert salt(server, ANN) == salt(server, BOB) != salt(server, BOB, "other")


def test_the_log_names_a_key_by_its_label(shared):
    with capture_logs([merge_contextvars]) as logs:
        for headers in (ANN, BOB, ADMIN):
            shared.http.post(COMPLETIONS, json={"prompt": "a"}, headers=headers)
            shared.http.post(COMPLETIONS, json={}, headers=headers)
    assert [line["tenant"] for line in logs] == [
        "key-1",
        "key-1",
        "key-2",
        "key-2",
        "admin",
        "admin",
    ]
    assert not any(key in str(logs) for key in [*TWO, "boss"])


@pytest.mark.parametrize(
    ("keys", "statuses"),
    [
        (Keys(), [200, 200, 200]),
        (Keys.numbered([], "boss"), [403, 403, 200]),
        (Keys.numbered(TWO[:1]), [401, 200, 401]),
        (Keys.numbered(TWO[:1], "boss"), [401, 403, 200]),
        (Keys.numbered(TWO, "anns-key"), [401, 200, 401]),
        (Keys.numbered(TWO), [401, 403, 401]),
    ],
)
def test_who_may_use_the_control_routes(tmp_path, keys, statuses):
    with serving(tmp_path, keys) as server:
        replies = [server.http.get("/is_paused", headers=each) for each in (NOBODY, ANN, ADMIN)]
        assert [reply.status_code for reply in replies] == statuses
        for route in [*server.service.controls, "/expert-profile"] if statuses[1] == 403 else ():
            is_get = route == "/expert-profile" or server.service.controls[route].method == "GET"
            reply = server.http.request("GET" if is_get else "POST", route, headers=ANN)
            assert (reply.status_code, reply.json()["error"]["code"]) == (403, "admin_key_required")


def test_a_web_page_cannot_use_a_server_without_a_key(tmp_path):
    with serving(tmp_path, Keys(), allowed_origins=["https://app.test"]) as server:

        def post(route, origin):
            headers = {"origin": origin, "content-type": "text/plain"}
            return server.http.post(route, content='{"prompt": "a"}', headers=headers)

        for origin in ("https://other.test", "null", "https://app.test.other.test", server.url):
            for route in (COMPLETIONS, "/pause"):
                reply = post(route, origin)
                assert (reply.status_code, reply.json()["error"]["code"]) == (
                    403,
                    "origin_not_allowed",
                )
        assert not server.engine.requests
        assert post(COMPLETIONS, "https://app.test").status_code == 200


@pytest.fixture
def no_keys(monkeypatch):
    for name in ("LOCKSTEP_API_KEY", "VLLM_API_KEY", "LOCKSTEP_ADMIN_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("words", "variables", "cause"),
    [
        ("", {"LOCKSTEP_API_KEY": ""}, "LOCKSTEP_API_KEY is set, but empty"),
        ("", {"VLLM_API_KEY": " \n"}, "VLLM_API_KEY is set, but empty"),
        ("--api-key a", {"LOCKSTEP_ADMIN_KEY": ""}, "LOCKSTEP_ADMIN_KEY is set, but empty"),
        ("--enable-weight-updates --api-key a b", {}, "each of the 2 API keys could pause"),
        ("--enable-weight-updates --host 0.0.0.0", {}, "anyone who can reach 0.0.0.0 could"),
    ],
)
def test_a_server_that_would_be_open_by_accident_does_not_start(
    no_keys, monkeypatch, words, variables, cause
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("lockstep.cli.main.start_rank", lambda *_: pytest.fail("it started"))
    with capture_logs() as logs:
        assert run_command(["serve", *words.split()]) == 1
    assert logs[-1]["event"].startswith("cannot start") and cause in logs[-1]["event"]


@pytest.mark.parametrize(
    ("words", "warns"),
    [
        ("--host 0.0.0.0", True),
        ("--host ::", True),
        ("--host 0.0.0.0 --enable-weight-updates --admin-key b", True),
        ("--host 0.0.0.0 --enable-weight-updates --api-key a", False),
        ("--host localhost --enable-weight-updates", False),
    ],
)
def test_a_server_that_others_can_reach_without_a_key_says_so(no_keys, words, warns):
    with capture_logs() as logs:
        configuration(["serve", *words.split()])
    assert any("there is no API key" in line["event"] for line in logs) == warns


FAIRNESS = "x-gateway-inference-fairness-id"


def test_a_request_is_charged_to_its_key_and_gets_no_priority_above_that_keys(tmp_path):
    keys = Keys({"ann": ApiKey("anns-key", 2.5, -5), "bob": ApiKey("bobs-key")})
    with serving(tmp_path, keys) as server:

        def sent(headers, priority):
            body = {"prompt": "a", "priority": priority, "n": 2}
            reply = server.http.post(COMPLETIONS, json=body, headers=headers).raise_for_status()
            assert server.request.parent == reply.json()["id"]
            return server.request.priority, server.request.tenancy

        assert sent(ANN, -999) == (-5, Tenancy("ann", 2.5))
        assert sent(ANN | {FAIRNESS: "team é".encode()}, -2)[0] == -2
        assert sent(BOB | {FAIRNESS: "team"}, -999) == (0, Tenancy("bob", 1, "team"))
        assert sent(BOB, 7)[0] == 7
        long = server.http.post(COMPLETIONS, json={}, headers=BOB | {FAIRNESS: "x" * 257})
        assert long.status_code == 400 and FAIRNESS in long.text


@pytest.mark.parametrize(("keys", "expected"), [([], -9), (TWO[:1], -9), (TWO, 0)])
def test_only_a_key_that_is_alone_may_have_any_priority_by_default(tmp_path, keys, expected):
    with serving(tmp_path, Keys.numbered(keys)) as server:
        server.http.post(COMPLETIONS, json={"prompt": "a", "priority": -9}, headers=ANN)
        assert server.request.priority == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("", "has no keys"),
        ("s3cret", "as TOML"),
        ('s3cret = "ann"', "Entry 1"),
        ('["s3cret key"]\nkey = "k"', "Entry 1"),
        ('[admin]\nkey = "s3cret"', "is not admin"),
        ('[a]\nkey = " "', "[a] in"),
        ('[a]\nkey = "s3cret"\nweight = 0', "weight"),
        ('[a]\nkey = "s3cret"\npriority = 1', "unknown field `priority`"),
        ('[a]\nkey = "s3cret"\n[b]\nkey = "s3cret\\n"', "[a] and [b]"),
    ],
)
def test_a_bad_file_of_keys_is_refused_without_a_key_being_shown(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "keys").write_text(text)
    with capture_logs() as logs:
        assert run_command(["serve", "--api-key-file", str(tmp_path / "keys")]) == 1
    assert cause in logs[-1]["event"] and "s3cret" not in logs[-1]["event"].replace(
        str(tmp_path), ""
    )
