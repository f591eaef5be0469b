from django.core.management import BaseCommand
from rq import Worker
from shop.tasks import queue


class Command(BaseCommand):
    help = "Price new orders."

    def handle(self, **options):
        Worker([queue], connection=queue.connection).work()
