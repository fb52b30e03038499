"""Who may do what: tenants, the admin key, web pages, and starts that would leave a door open."""

import pytest
from structlog.contextvars import merge_contextvars
from structlog.testing import capture_logs

from lockstep.config import Keys
from lockstep.frontend.openai.responses import store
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
    with serving(tmp_path_factory.mktemp("shared"), Keys(TWO, "boss")) as server:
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
    with serving(tmp_path, Keys(TWO), share_prefix_cache=True) as server:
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
        (Keys([], "boss"), [403, 403, 200]),
        (Keys(TWO[:1]), [401, 200, 401]),
        (Keys(TWO[:1], "boss"), [401, 403, 200]),
        (Keys(TWO, "anns-key"), [401, 200, 401]),
        (Keys(TWO), [401, 403, 401]),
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
