from tests.gateway.rig import key_ring
from towpath.agent.gateway.config import merge_limit_use
from towpath.wire.gateway import LimitUse


def test_a_new_leader_cannot_lower_todays_tokens_of_a_key_that_still_exists():
    known = {
        "kept": LimitUse(requests={5: 1}, tokens={9: 100}),
        "revoked": LimitUse(tokens={9: 100}),
        "yesterday": LimitUse(tokens={8: 100}),
    }
    received = {"kept": LimitUse(requests={6: 2}, tokens={9: 40})}

    merged = merge_limit_use(known, received, key_ring(kept={}, yesterday={}), today=9)

    assert merged == {"kept": LimitUse(requests={6: 2}, tokens={9: 100})}
