import os
from urllib.parse import quote
from urllib.request import urlopen

from redis import Redis
from rq import Queue

from shop.models import Order

queue = Queue(connection=Redis.from_url(os.environ["REDIS_URL"]))


def price(order_id):
    order = Order.objects.get(id=order_id)
    with urlopen(f"{os.environ['PRICES_URL']}/{quote(order.item)}") as reply:
        order.cents = int(reply.read())
    order.save()
