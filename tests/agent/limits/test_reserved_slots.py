from towpath.agent.limits.reserved_slots import SPENT_FOR_S, ReservedSlots, placeholder_pin

PIN, OTHER = "0123456789abcdef" * 2, "f" * 32


def test_a_withdrawn_pin_admits_nobody_and_keeps_its_slot_until_freed():
    slots = ReservedSlots()
    slots.take(PIN, "chat/http", "a", expires_at=10)
    assert slots.withdraw(PIN, 1)
    assert slots.of("chat/http") == {placeholder_pin(PIN): "a"}
    assert slots.taken("chat/http", "a") == 1
    assert not slots.withdraw(PIN, 2)
    slots.free(PIN)
    assert not slots.of("chat/http")
    assert slots.spent(PIN)


def test_a_stand_in_is_a_pin_that_leads_back_and_cannot_be_reserved():
    assert placeholder_pin(OTHER) == "0" * 32
    assert placeholder_pin(placeholder_pin(PIN)) == PIN
    slots = ReservedSlots()
    slots.take(PIN, "chat/http", "a", expires_at=10)
    assert slots.spent(placeholder_pin(PIN))


def test_a_release_that_overtakes_its_reservation_is_remembered_for_a_while():
    slots = ReservedSlots()
    slots.withdraw(PIN, 0)
    assert slots.spent(PIN)
    slots.withdraw(OTHER, SPENT_FOR_S + 1)
    assert not slots.spent(PIN)


def test_a_slot_expires_once():
    slots = ReservedSlots()
    slots.take(PIN, "chat/http", "a", expires_at=10)
    assert (slots.expired(9), slots.expired(10)) == ([], [PIN])
    slots.withdraw(PIN, 10)
    assert not slots.expired(11)
