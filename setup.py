from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="wsqueue",
    version="0.1.0",
    description="WebSocket feeds, a durable PostgreSQL queue and rate limits for synchronous Python",
    long_description=Path(__file__).with_name("README.rst").read_text(encoding="utf-8"),
    long_description_content_type="text/x-rst",
    license="MIT",
    python_requires=">=3.10",
    packages=find_packages(include=["wsqueue", "wsqueue.*"]),
    package_data={"wsqueue": ["py.typed"], "wsqueue.postgres": ["migrations/*.sql"]},
    install_requires=["websocket-client>=1.8", "psycopg2-binary>=2.9.5", "click>=8.1", "rich>=13"],
)
