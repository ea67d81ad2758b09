from tests.support.lanes import lane, loft, one_lane  # noqa: F401
