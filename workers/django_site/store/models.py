from django.db import models


class Order(models.Model):
    email = models.EmailField()
    is_confirmed = models.BooleanField(default=False)
