from towpath.agent.gateway.delivery import MOST_ROWS, Delivery
from towpath.wire.gateway import UsageCounter, UsageRow


def counter(**requests_by_key) -> UsageCounter:
    rows = [UsageRow(key=key, model="m", requests=count) for key, count in requests_by_key.items()]
    return UsageCounter(rows=rows)


def report(delivery, totals, *, term=1) -> list[str]:
    """The keys of the rows that a delivered report carried."""
    news = delivery.undelivered({"c": totals})
    delivery.delivered(news, "cluster", term)
    return [row.key for row in news["c"].rows]


def test_only_changed_rows_are_sent():
    delivery = Delivery()

    assert report(delivery, counter(a=1, b=1)) == ["a", "b"]
    assert report(delivery, counter(a=1, b=2)) == ["b"]
    assert report(delivery, counter(a=1, b=2)) == []


def test_many_rows_take_several_reports_and_a_counter_ends_with_its_last():
    large = counter(**{f"k{n}": 1 for n in range(MOST_ROWS + 1)}).model_copy(update={"ended": True})
    delivery, told = Delivery(), []
    for _ in range(3):
        news = delivery.undelivered({"c": large, "d": large})
        delivery.delivered(news, "cluster", 1)
        told.append([(len(part.rows), part.ended) for part in news.values()])

    assert told == [
        [(MOST_ROWS, False), (0, False)],
        [(1, True), (MOST_ROWS - 1, False)],
        [(0, True), (2, True)],
    ]


def test_a_new_leader_or_a_failed_report_gets_every_row_again():
    delivery = Delivery()
    report(delivery, counter(a=1, b=1))

    assert report(delivery, counter(a=1, b=2), term=2) == ["b"]
    assert report(delivery, counter(a=1, b=2), term=2) == ["a"]
    delivery.failed()
    assert report(delivery, counter(a=1, b=2), term=2) == ["a", "b"]
