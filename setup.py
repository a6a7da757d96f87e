from pathlib import Path
from runpy import run_path

from setuptools import find_packages, setup

hosts = {
    "flask": ["flask>=2.3"],
    "django": ["django>=4.2"],
    "dashboard": ["jinja2>=3.1", "werkzeug>=3"],
    "prometheus": ["prometheus-client>=0.17"],
    "requests": ["requests>=2.30"],
    "httpx": ["httpx>=0.25"],
    "pandas": ["pandas>=1.5"],
    "opentelemetry": ["opentelemetry-api>=1.24"],
    "notebook": ["ipykernel>=6.15"],
}
# The API reference imports every integration.
docs = ["sphinx>=7", *sorted({requirement for requirements in hosts.values() for requirement in requirements})]
test = [
    *docs,
    "build",
    "django-stubs",
    "eventlet",
    "flask-sqlalchemy",
    "gevent",
    "greenlet",
    "gunicorn",
    "hypothesis",
    "ipykernel!=7.0.*,!=7.1.*,!=7.2.*,!=7.3.*",  # these can miss a request that comes while they reply, and hang
    "matplotlib",
    "mypy",
    "nbclient",
    "opentelemetry-instrumentation-flask",
    "opentelemetry-sdk",
    "psycopg[binary]",
    "pydantic>=2",
    "pytest",
    "pytest-timeout",
    "pytest-xdist",
    "pyuwsgi",
    "ruff",
    "selenium",
    "sentry-sdk>=2",
    "setuptools>=70.1",
    "sqlalchemy>=2",
    "trustme",
    "types-psycopg2",
    "types-requests",
    "websockets>=15",
]
bench = [
    *hosts["dashboard"],
    "asyncpg",
    "awa-pg>=0.6.9",
    "limits",
    "matplotlib",
    "orjson",
    "pgmq>=1.1.4",
    "pgqueuer>=1.6",
    "picows",
    "procrastinate>=3",
    "psycopg[binary,pool]",
    "pyrate-limiter",
    "redis[hiredis]>=5",
    "throttled-py",
    "trustme",
    "uvloop",
    "websockets>=15",
]

setup(
    name="wsqueue",
    version=run_path(str(Path(__file__).with_name("wsqueue") / "version.py"))["VERSION"],
    description="WebSocket feeds, a durable PostgreSQL queue and rate limits for synchronous Python",
    long_description=Path(__file__).with_name("README.rst").read_text(encoding="utf-8"),
    long_description_content_type="text/x-rst",
    author="the wsqueue authors",
    license="MIT",
    license_files=["LICENSE"],
    classifiers=[
        "Operating System :: MacOS",
        "Operating System :: POSIX",
        "Programming Language :: Python :: 3",
        "Typing :: Typed",
    ],
    python_requires=">=3.10",
    packages=find_packages(include=["wsqueue", "wsqueue.*"]),
    package_data={"wsqueue": ["py.typed", "**/*.sql", "**/*.html", "**/*.css", "**/*.js", "**/*.txt"]},
    install_requires=[
        "websocket-client>=1.8",
        "psycopg2-binary>=2.9.13",
        "msgspec>=0.20",
        "idna>=3",
        "cronsim>=2.7",
        "click>=8.1",
        "rich>=13",
    ],
    extras_require={**hosts, "docs": docs, "test": test, "bench": bench, "fuzz": ["atheris"]},
    entry_points={
        "console_scripts": ["wsqueue = wsqueue.cli:main"],
        "flask.commands": ["wsqueue = wsqueue.cli.flask:command"],
        "pytest11": ["wsqueue.testing.fixtures = wsqueue.testing.fixtures"],
    },
)
