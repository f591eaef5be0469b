import json

import pytest

from towpath.gateway.body import parse_body

SYSTEM = {"role": "system", "content": "Be brief. " * 5000}


def key(path="chat/completions", **members):
    data = json.dumps({**members, "model": "m"}).encode()
    return parse_body(data, b"").affinity(f"/v1/{path}".encode())


def user(content):
    return {"role": "user", "content": content}


LATER = [{"role": "assistant", "content": None, "tool_calls": []}, user("And then?")] * 20


def test_every_turn_of_a_chat_has_the_key_of_the_first():
    first = key(messages=[SYSTEM, user("Hi")])

    assert first and first == key(messages=[SYSTEM, user("Hi"), *LATER])


def test_chats_that_share_only_a_system_prompt_or_only_a_greeting_differ():
    keys = {key(messages=[SYSTEM, user(f"Question {number}")]) for number in range(50)}
    keys |= {
        key("messages", system=f"Agent {number}", messages=[user("Hi")]) for number in range(50)
    }
    picture = [{"type": "image_url", "image_url": {"url": f"data:{n}"}} for n in range(50)]
    keys |= {key(messages=[user([part])]) for part in picture}

    assert len(keys) == 150


def test_a_cache_marker_that_moves_on_leaves_the_key_as_it_was():
    marked = [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]

    assert key("messages", messages=[user(marked)]) == key(
        "messages", messages=[user("Hi"), *LATER]
    )


def test_responses_and_long_prompts_keep_their_key_as_they_grow():
    assert key("responses", input="Hi") == key("responses", input=[user("Hi"), *LATER])
    assert key("responses", input="Hi") != key("responses", input="Ho")
    assert key("completions", prompt="a" * 2000) == key("completions", prompt="a" * 2000 + "b")
    assert key("completions", prompt="a") != key("completions", prompt="b")


@pytest.mark.parametrize("members", [{"input": "Hi"}, {"messages": [1]}, {"messages": []}])
def test_a_body_without_a_conversation_has_no_key(members):
    assert key("embeddings", **members) is None


def test_the_line_that_claude_code_changes_in_each_request_is_not_part_of_the_key():
    def keys(nonce, agent="You are an agent."):
        line = f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};"
        blocks = [{"type": "text", "text": line}, {"type": "text", "text": agent}]
        joined = {"role": "system", "content": f"{line}\n{agent}"}
        return {
            key("messages", system=blocks, messages=[user("Hi")]),
            key(messages=[joined, user("Hi")]),
        }

    assert keys("a1") == keys("b22")
    assert keys("a1").isdisjoint(keys("a1", "You are another."))
