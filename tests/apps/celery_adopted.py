"""The one line that moves `celery_shop` over."""

import os

import celery_shop
from broker_sched_celery import adopt

app = adopt(celery_shop.app, executor=os.environ.get("SHOP_EXECUTOR", "thread"))
