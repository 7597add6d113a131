"""Once a lease is revoked, no write is under way and none starts."""

import pytest

import gapless as gl
from gapless._cluster.lease import Lease, Revoked


@pytest.fixture
def lease(tmp_path):
    lease = Lease(tmp_path / "lease", "first")
    lease.grant()
    return lease


def test_a_revoked_lease_is_not_revived_by_the_next_calls(lease):
    lease.revoke()
    with pytest.raises(Revoked), lease.held():
        pass
    Lease(lease.path, "second").grant()
    with pytest.raises(Revoked), lease.held():
        pass


def test_revoking_does_not_pass_a_write_that_is_under_way(lease):
    with lease.held():
        with pytest.raises(gl.Timeout, match="stuck in a write"):
            lease.revoke(patience=0)
        with pytest.raises(Revoked), lease.held():
            pass
    lease.revoke(patience=0)
    assert not lease.path.exists()
