SECRET_KEY = "only an example"
INSTALLED_APPS = ["broker_sched_django", "store"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "store.db"}}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
