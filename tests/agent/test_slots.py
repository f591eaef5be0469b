from towpath.agent.decide.slots import SPENT_FOR_S, Slots, stand_in

PIN, OTHER = "0123456789abcdef" * 2, "f" * 32


def test_a_withdrawn_pin_admits_nobody_and_keeps_its_slot_until_freed():
    slots = Slots()
    slots.take(PIN, "chat/http", "a", expires_at=10)
    assert slots.withdraw(PIN, 1)
    assert slots.of("chat/http") == {stand_in(PIN): "a"}
    assert slots.taken("chat/http", "a") == 1
    assert not slots.withdraw(PIN, 2)
    slots.free(PIN)
    assert not slots.of("chat/http")
    assert slots.spent(PIN)


def test_a_stand_in_is_a_pin_that_leads_back_and_cannot_be_reserved():
    assert stand_in(OTHER) == "0" * 32
    assert stand_in(stand_in(PIN)) == PIN
    slots = Slots()
    slots.take(PIN, "chat/http", "a", expires_at=10)
    assert slots.spent(stand_in(PIN))


def test_a_release_that_overtakes_its_reservation_is_remembered_for_a_while():
    slots = Slots()
    slots.withdraw(PIN, 0)
    assert slots.spent(PIN)
    slots.withdraw(OTHER, SPENT_FOR_S + 1)
    assert not slots.spent(PIN)


def test_a_slot_expires_once():
    slots = Slots()
    slots.take(PIN, "chat/http", "a", expires_at=10)
    assert (slots.expired(9), slots.expired(10)) == ([], [PIN])
    slots.withdraw(PIN, 10)
    assert not slots.expired(11)
