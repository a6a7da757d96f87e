"""A Django site around the manual's app. Django's settings are global, so it runs in processes of its own."""

import os
import sys

if os.environ["DRIVER"] == "psycopg2":
    sys.modules["psycopg"] = None  # Django prefers it wherever it can be imported

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": os.environ["DATABASE"],
        "USER": "postgres",
        "HOST": "127.0.0.1",
        "PORT": os.environ["PORT"],
        "CONN_MAX_AGE": None,
    },
    "files": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
}
INSTALLED_APPS = ["django_shop"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
