from tests.support.jobs import run_job  # noqa: F401
