from django.core.management import BaseCommand
from django.db.models import Sum
from shop.models import Order


class Command(BaseCommand):
    help = "Print the sum of all orders."

    def handle(self, **options):
        self.stdout.write(
            f"{Order.objects.aggregate(cents=Sum('cents', default=0))['cents']} cents"
        )
