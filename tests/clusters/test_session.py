"""A RAY_ADDRESS that leads nowhere. It runs in a process of its own, where Ray is not yet up."""

import socket

import pytest

from tests.support import finish, start


@pytest.mark.parametrize(("scheme", "fix"), [("", "or unset it"), ("http://", "ray job submit")])
def test_unusable_address_is_refused_with_the_mend(tmp_path, scheme, fix):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = "{}{}:{}".format(scheme, *closed.getsockname())
        status, output = finish(start("doctor", cwd=tmp_path, RAY_ADDRESS=address))
    assert status == 1 and address in output and fix in output, output
    assert "Traceback" not in output
