"""The databases and blob stores that a server can be started on."""

import os

import pytest

from tests.support.services import S3, Postgres

COMBINATIONS = ("sqlite+folder", "sqlite+s3", "postgres+folder", "postgres+s3")


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        choices=COMBINATIONS,
        default=COMBINATIONS[0],
        help="Where the shared server keeps its catalog and its blobs.",
    )


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as service:
        yield service


@pytest.fixture(scope="session")
def s3():
    """From its first use, this process and its children have the `AWS_*` variables for it."""
    with S3() as service, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in service.environment.items():
            patch.setenv(name, value)
        yield service


@pytest.fixture
def postgres_url(postgres):
    """The URL of an empty database."""
    return postgres.new_database()


@pytest.fixture
def s3_arguments(s3):
    """Arguments of `serve` for an empty prefix of a bucket."""
    return ["--blobs", s3.new_prefix()]


def arguments_for(combination, request):
    """Return the arguments of `serve` for an empty store on one of the `COMBINATIONS`."""
    arguments = []
    if "postgres" in combination:
        arguments += ["--database", request.getfixturevalue("postgres").new_database()]
    if "s3" in combination:
        arguments += ["--blobs", request.getfixturevalue("s3").new_prefix()]
    return arguments


@pytest.fixture(scope="session")
def backend_arguments(request):
    """Arguments of `serve` for the shared `server`."""
    return arguments_for(request.config.getoption("backends"), request)
