from django.db import models


class Order(models.Model):
    item = models.TextField()
    cents = models.IntegerField(null=True)
