from towpath.agent.gateway.delivery import Delivery
from towpath.wire.gateway import UsageCounter, UsageRow


def counter(**requests_by_key) -> UsageCounter:
    rows = [UsageRow(key=key, model="m", requests=count) for key, count in requests_by_key.items()]
    return UsageCounter(rows=rows)


def report(delivery, totals, *, term=1, ended=False) -> list[str]:
    """The keys of the rows that a delivered report carried."""
    news = delivery.undelivered("c", totals, ended=ended)
    delivery.delivered({"c": news}, "cluster", term)
    return [row.key for row in news.rows]


def test_only_changed_rows_are_sent_until_the_counter_ends():
    delivery = Delivery()

    assert report(delivery, counter(a=1, b=1)) == ["a", "b"]
    assert report(delivery, counter(a=1, b=2)) == ["b"]
    assert report(delivery, counter(a=1, b=2)) == []
    assert report(delivery, counter(a=1, b=2), ended=True) == ["a", "b"]


def test_a_new_leader_or_a_failed_report_gets_every_row_again():
    delivery = Delivery()
    report(delivery, counter(a=1, b=1))

    assert report(delivery, counter(a=1, b=2), term=2) == ["b"]
    assert report(delivery, counter(a=1, b=2), term=2) == ["a"]
    delivery.failed()
    assert report(delivery, counter(a=1, b=2), term=2) == ["a", "b"]
