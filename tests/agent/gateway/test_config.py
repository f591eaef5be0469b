from tests.agent.samples import group
from tests.gateway.rig import key_ring
from towpath.agent.gateway.config import gateway_config, merge_limit_use, secrets_of_moved
from towpath.config.settings import ClusterSettings
from towpath.gateway.files import App, Config, Provider
from towpath.wire.assignment import Assignment, ClusterKeys
from towpath.wire.gateway import LimitUse
from towpath.wire.targets import Offer, ProviderTarget, TargetGroup


def test_prompts_are_hashed_only_where_a_prefix_chooses_among_replicas():
    def app(name, by_prefix, **placed):
        return group(name, **placed).model_copy(update={"models": [name], "by_prefix": by_prefix})

    groups = {
        "pair/http": app("pair", True, a="n1", b="n2"),
        "alone/http": app("alone", True, a="n1"),
        "plain/http": app("plain", None, a="n1", b="n2"),
    }
    keys = ClusterKeys(peer="aa", client="bb")
    assignment = Assignment.model_construct(settings=ClusterSettings(), keys=keys)

    config = gateway_config(groups, assignment, "return.sock", {})

    assert [name for name, model in config.models.items() if model.by_prefix] == ["pair"]


def test_the_gateway_learns_its_route():
    settings, keys = ClusterSettings(gateway_route="/llm"), ClusterKeys(peer="aa", client="bb")
    assignment = Assignment.model_construct(settings=settings, keys=keys)

    assert gateway_config({}, assignment, "return.sock", {}).route == "/llm"


def test_a_new_leader_cannot_lower_todays_tokens_of_a_key_that_still_exists():
    known = {
        "kept": LimitUse(requests={5: 1}, tokens={9: 100}),
        "revoked": LimitUse(tokens={9: 100}),
        "yesterday": LimitUse(tokens={8: 100}),
    }
    received = {"kept": LimitUse(requests={6: 2}, tokens={9: 40})}

    merged = merge_limit_use(known, received, key_ring(kept={}, yesterday={}), today=9)

    assert merged == {"kept": LimitUse(requests={6: 2}, tokens={9: 100})}


def test_a_new_url_gets_no_old_key_however_many_configs_pass_before_the_new_one_comes():
    offer = Offer(provider=ProviderTarget(url="https://new.test", secret="KEY", secret_version=2))
    group = TargetGroup(app_name="a", protocol="http", route_prefix="/v1", targets={}, offer=offer)

    def config(key):
        app = App(provider=Provider(url="https://new.test", has_key=True, key=key, timeout_s=1))
        return Config(return_socket="", models={}, apps={"a/http": app}, keys={}, max_body_bytes=1)

    assert secrets_of_moved({"a/http": group}, config(None)) == {"KEY"}
    assert not secrets_of_moved({"a/http": group}, config("in use"))
    assert secrets_of_moved({"b/http": group}, config("another app's")) == {"KEY"}
