"""Sets Django up and holds the app, as `wsgi.py` does for a web server.

Workers, servers and child processes load `broker_sched_django.main:app`.
"""

from broker_sched_django.startup import set_django_up

app = set_django_up()
