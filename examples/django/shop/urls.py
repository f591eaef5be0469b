from django.http import JsonResponse
from django.urls import path

from shop import tasks
from shop.models import Order


def orders(request):
    if request.method == "POST":
        order = Order.objects.create(item=request.POST["item"])
        tasks.queue.enqueue(tasks.price, order.id)
    return JsonResponse(
        {"shop": "Chandlery", "orders": list(Order.objects.values("item", "cents"))}
    )


urlpatterns = [path("orders", orders)]
