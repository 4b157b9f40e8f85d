import os

SECRET_KEY = "only an example"
INSTALLED_APPS = ["store"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": os.environ.get("STORE_DATABASE", "store.db"),
    }
}
